#include "server/request_log.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <utility>

#include "base/format.h"

namespace stretto::server {
namespace {

// A client chooses this text, and it must neither pass for several columns nor break the log's encoding.
std::string as_word(std::string_view text) {
  std::string word(text.substr(0, 80));
  std::ranges::replace_if(
      word, [](char letter) { return letter <= ' ' || letter > '~'; }, '?');
  return word;
}

}  // namespace

RequestLog::RequestLog(std::string id, std::string_view method, std::string_view path)
    : id(std::move(id)), request_line(as_word(method) + " " + as_word(path)) {}

RequestLog::~RequestLog() {
  if (!logs(level)) return;
  const auto total = std::chrono::round<std::chrono::milliseconds>(Clock::now() - arrival);
  try {
    if (summarize) details += " " + summarize();
    log_message(level, strformat("{} {} {}{} total_ms={}", id, request_line, status, details, total.count()));
  } catch (const std::exception&) {
    // Without memory for the line, it is lost and the server goes on.
  }
}

void RequestLog::note(const HttpError& error) {
  status = error.status;
  level = status == 429 || status >= 500 ? LogLevel::kWarning : LogLevel::kInfo;
  if (!error.param.empty()) details += " param=" + as_word(error.param);
  if (!error.code.empty()) details += " code=" + error.code;
  if (status == 500) log_message(LogLevel::kError, strformat("A request failed ({}): {}", id, error.what()));
}

}  // namespace stretto::server
