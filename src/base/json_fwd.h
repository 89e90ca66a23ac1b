// For headers. Source files that work with JSON values include base/json.h.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace stretto {

// Keeps the order of keys, which chat templates and schemas show to the model. Looking a key up is linear.
using Json = nlohmann::ordered_json;

}  // namespace stretto
