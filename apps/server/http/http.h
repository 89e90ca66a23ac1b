// HTTP/1.1 with a thread per connection. The rest of the server sees only these types.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/http/waiting.h"

namespace stretto::server {

inline constexpr size_t kMaxBodyBytes = size_t{64} << 20;

struct HttpError : std::runtime_error {
  HttpError(int status, const std::string& message, std::string param = "", std::string code = "")
      : std::runtime_error(message), status(status), param(std::move(param)), code(std::move(code)) {}

  int status;
  std::string param;  // The field at fault; may be empty, as may the code.
  std::string code;
};

struct HttpRequest {
  std::string_view method;  // HEAD arrives as GET.
  std::string_view path;
  std::function<std::string(const std::string& name)> header;  // Empty if absent.
  std::function<std::string()> read_body;                      // Of a POST, once. Throws HttpError.
  Client client;                                               // Stays usable while the response streams.
};

// Sends bytes at once. False if the client has left or stopped reading.
using Send = std::function<bool(std::string_view bytes)>;

struct HttpResponse {
  int status = 200;
  std::string content_type;
  std::string body;
  std::function<void(const Send&)> stream;  // In place of `body`. It may be destroyed without being called.
  std::vector<std::pair<std::string, std::string>> headers;
};

// These are called on the connections' threads.
struct HttpHandlers {
  std::function<HttpResponse(const HttpRequest&)> answer;
  std::function<HttpResponse(const HttpError&)> refuse;  // For a request that is unreadable, or cannot be served.
};

class HttpServer {
 public:
  // Takes the port, or a free one for 0; clients then wait for `start`. `patience` is how long a client may take to
  // send a request, and how long it may leave a response unread.
  HttpServer(const std::string& host, int port, std::chrono::seconds patience);
  ~HttpServer();

  int port() const;
  bool listens_on_loopback() const;

  // Connections beyond `max_connections`, or beyond what the limits on files and threads allow, get a 503.
  void start(HttpHandlers handlers, int max_connections);

  // Sleeps until `descriptor` is readable, and returns true; or returns false if the listening socket fails first.
  bool serve_until(int descriptor) const;

  // Whether no request is being answered. One that is still being sent does not count.
  bool idle() const;

  // Waits until the server is idle, and then closes the port and every connection.
  void finish();

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace stretto::server
