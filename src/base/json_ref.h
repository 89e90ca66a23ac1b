#pragma once

#include <memory>

#include "base/json_fwd.h"

namespace stretto {

// A part of a parsed document, which it keeps alive. Null means absent. Copying it copies no JSON.
using JsonRef = std::shared_ptr<const Json>;

const Json& or_null(const JsonRef& value);

}  // namespace stretto
