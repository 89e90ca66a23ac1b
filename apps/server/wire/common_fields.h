// The parts of reading a request that every protocol shares.
#pragma once

#include <string_view>

#include "engine/engine_core.h"
#include "server/wire/fields.h"

namespace stretto::server {

// Takes a reasoning effort out of `from`, which may be `options` itself, and sets the options that it stands for.
void read_effort(Fields& from, std::string_view name, Fields& options);

// The client's own `chat_template_kwargs` win over it.
void add_template_variable(Fields& options, const char* name, Json value);

// Turns thinking on or off, unless the request does so with one of Stretto's own options.
void set_thinking(Fields& options, bool thinks);

// Hands a protocol's remaining fields to the engine, with `input` under the name `input_name`. Fields that cannot
// change a reply are dropped first.
Request read_request(const EngineCore& engine, Fields options, std::string_view input_name, Json input);

}  // namespace stretto::server
