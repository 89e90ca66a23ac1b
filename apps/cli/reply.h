// Running one request in front of the user.
#pragma once

#include "base/json_fwd.h"
#include "cli/commands.h"

namespace stretto::cli {

// Streams the text and tool calls to standard output, and the reasoning and figures to standard error. An interruption
// cancels the request.
Result stream_reply(Engine& engine, Json request, const ViewSettings& view);

// The same, but prints only the result's JSON and the figures.
void print_reply_json(Engine& engine, const Json& request);

}  // namespace stretto::cli
