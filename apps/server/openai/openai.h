// OpenAI's three protocols. Each function throws for a field that cannot be honoured.
#pragma once

#include "server/openai/response_store.h"
#include "server/wire/fields.h"
#include "server/wire/wire_format.h"

namespace stretto::server {

Call read_chat_call(Fields fields, const CallContext& context);                             // /v1/chat/completions
Call read_text_call(Fields fields, const CallContext& context);                             // /v1/completions
Call read_responses_call(Fields fields, const CallContext& context, ResponseStore& store);  // /v1/responses

}  // namespace stretto::server
