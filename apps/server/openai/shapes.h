// The JSON that OpenAI's three kinds of reply share.
#pragma once

#include <string>
#include <string_view>

#include "server/wire/wire_format.h"

namespace stretto::server {

Json openai_error(const HttpError& error);

// JSON has no infinity, so an impossible token gets -9999, as it does from OpenAI. A NaN fails the request.
float wire_logprob(float logprob);

// A token that is not whole characters is spelt out, so that two such alternatives stay apart.
std::string token_text(std::string_view bytes);

// A token's text, bytes and log-probability, and the same for its alternatives.
Json format_token(const EngineCore& engine, const OutputToken& token);

}  // namespace stretto::server
