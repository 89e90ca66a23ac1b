// The reply of /v1/responses.
#pragma once

#include <functional>
#include <memory>

#include "server/wire/wire_format.h"

namespace stretto::server {

struct ResponsesOptions {
  Json settings;  // The request's fields that a response repeats.
  bool logprobs = false;

  // Gets the output items before the client sees the response's end, and so before it can refer to them. Optional.
  std::function<void(const Json& output)> keep;
};

std::unique_ptr<WireFormat> make_responses_format(const CallContext& context, ResponsesOptions options);

}  // namespace stretto::server
