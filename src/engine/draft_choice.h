// Which draft model to load, and whether it can serve. Both are known from the small files, before any weights are
// fetched.
#pragma once

#include <string>

#include "engine/open_model.h"

namespace stretto {

// For "auto", the Hub name of the drafter that is known for `target`, or nothing; it logs which. Other names stay.
std::string resolve_draft_model(const std::string& draft_model, const ModelFiles& target);

// Refuses a plain model whose tokens are not the target's, and a drafter with a file that would be ignored.
void check_draft_files(const ModelFiles& target, const ModelFiles& drafter);

}  // namespace stretto
