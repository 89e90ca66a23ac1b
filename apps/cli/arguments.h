#pragma once

#include "cli/commands.h"

namespace stretto::cli {

// Rejects a wrong call. The values of request options are left for the engine to judge.
Command parse_arguments(int argc, const char* const* argv);

}  // namespace stretto::cli
