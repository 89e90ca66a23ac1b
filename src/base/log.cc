#include "base/log.h"

#include <atomic>
#include <cstdio>
#include <mutex>
#include <set>
#include <string>

namespace stretto {
namespace {

// Warnings may quote a request, so clients could otherwise fill the memory with different ones.
constexpr size_t kMaxRemembered = 1024;

std::atomic<LogLevel> current_level = LogLevel::kInfo;

}  // namespace

void set_log_level(LogLevel level) { current_level = level; }
bool logs(LogLevel level) { return level <= current_level; }

void log_message(LogLevel level, std::string_view message) {
  if (!logs(level)) return;
  std::string line = level == LogLevel::kError ? "error: " : level == LogLevel::kWarning ? "warning: " : "";
  for (size_t i = 0; i < message.size(); ++i) {
    const auto byte = static_cast<unsigned char>(message[i]);
    // U+0080 to U+009F are controls too, and a terminal may obey them.
    const bool c1 = byte == 0xC2 && i + 1 < message.size() && static_cast<unsigned char>(message[i + 1]) < 0xA0;
    line += byte < 0x20 || byte == 0x7F || c1 ? '?' : message[i];
    i += c1;
  }
  line += '\n';
  std::fwrite(line.data(), 1, line.size(), stderr);
}

void warn_once(std::string_view message) {
  static std::mutex mutex;
  static std::set<size_t> said;
  {
    const std::lock_guard lock(mutex);
    if (said.size() == kMaxRemembered) said.clear();
    if (!said.insert(std::hash<std::string_view>()(message)).second) return;
  }
  log_message(LogLevel::kWarning, message);
}

}  // namespace stretto
