// Tools for a model whose chat template knows none. They are described in the system message, and earlier calls and
// results become ordinary text, in CallForm::kGeneral.
#pragma once

#include "base/json_fwd.h"

namespace stretto {

// `messages` have been normalized. `tools` is null if the model is to call none.
Json write_tools_as_text(Json messages, const Json& tools);

}  // namespace stretto
