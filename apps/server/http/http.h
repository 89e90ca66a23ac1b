// HTTP/1.1 with a thread per connection. The rest of the server sees only these types.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace stretto::server {

inline constexpr size_t kMaxBodyBytes = size_t{64} << 20;

// More wait to be accepted.
inline constexpr int kMaxConnections = 4096;

struct HttpRequest {
  std::string_view method;  // HEAD arrives as GET.
  std::string_view path;
  std::function<std::string(const std::string& name)> header;  // Empty if absent.
  std::function<std::string()> read_body;                      // Of a POST, once. Throws HttpError.
  std::function<bool()> client_left;                           // Stays usable while the response streams.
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

using HttpHandler = std::function<HttpResponse(const HttpRequest&)>;

class HttpServer {
 public:
  // Takes the port, or a free one for 0; clients then wait for `start`. `patience` is how long a client may take to
  // send a request, and how long it may leave a response unread.
  HttpServer(const std::string& host, int port, std::chrono::seconds patience);
  ~HttpServer();  // Waits for the open connections.

  int port() const;
  bool listens_on_loopback() const;

  // Calls `handler`, which must not throw, on the connections' threads.
  void start(HttpHandler handler);

  bool accepting() const;  // False once the listening socket has failed.
  bool idle() const;       // Whether no request is being read or answered.
  void stop();             // Closes the port and waits for the open connections.

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace stretto::server
