#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "base/log.h"
#include "server/http/http.h"

namespace stretto::server {

// The log's line for one request. It is written on destruction, which for a stream is after the last event.
struct RequestLog {
  RequestLog(std::string id, std::string_view method, std::string_view path);
  RequestLog(const RequestLog&) = delete;
  RequestLog& operator=(const RequestLog&) = delete;
  ~RequestLog();

  // A refusal's message may quote the prompt, so only its field and its code are kept.
  void note(const HttpError& error);

  std::string id;
  std::string request_line;  // The method and the path.
  int status = 200;
  LogLevel level = LogLevel::kInfo;
  std::string details;                     // Pairs of a name and a value, each after a space.
  std::function<std::string()> summarize;  // Gives more of them at the end. Optional.
  Clock::time_point arrival = Clock::now();
};

}  // namespace stretto::server
