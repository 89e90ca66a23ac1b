// Messages for whoever runs the program, on standard error. Control characters in them are made visible.
#pragma once

#include <string_view>

namespace stretto {

enum class LogLevel { kError, kWarning, kInfo, kDebug };

// For the whole process. Messages beyond the level are dropped; it starts at kInfo.
void set_log_level(LogLevel level);
bool logs(LogLevel level);

void log_message(LogLevel level, std::string_view message);

// A warning that is not repeated when the same words come again.
void warn_once(std::string_view message);

}  // namespace stretto
