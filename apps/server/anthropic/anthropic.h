// Anthropic's Messages API, at /v1/messages.
#pragma once

#include <memory>
#include <string>

#include "server/wire/fields.h"
#include "server/wire/wire_format.h"

namespace stretto::server {

// Throws for a field that cannot be honoured.
Call read_messages_call(Fields fields, const CallContext& context);

struct MessagesOptions {
  int max_tokens = 0;         // The request's own limit, before it is cut to the context.
  bool shows_thought = true;  // Otherwise a thought is an empty block.
};

std::unique_ptr<WireFormat> make_messages_format(const CallContext& context, const MessagesOptions& options);

Json anthropic_error(const HttpError& error, const std::string& request_id);

}  // namespace stretto::server
