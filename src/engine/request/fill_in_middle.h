// The option `suffix` for a model that decodes token by token, and so must read the suffix before it writes.
#pragma once

#include <string>

#include "decode/sequence.h"
#include "engine/request/request.h"
#include "text/tokenizer.h"

namespace stretto {

// Rewrites the prompt with the tokenizer's fill-in-the-middle tokens, and adds the stop tokens that go with them.
void add_suffix(const Tokenizer& tokenizer, const std::string& suffix, Request& request, Prompt& prompt);

}  // namespace stretto
