// HTTP GET through the system's libcurl. It is loaded on first use, so that it brings the system's certificates and
// costs nothing to those who never download.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace stretto {

struct HttpResponse {
  enum class Fault : uint8_t { kNone, kUnreachable, kInterrupted, kPermanent };

  bool has_content() const { return status == 200 || status == 206; }
  bool succeeded() const { return fault == Fault::kNone && has_content(); }
  std::string header(const std::string& lower_case_name) const;  // Empty if absent.

  int status = 0;
  std::map<std::string, std::string> headers;
  Fault fault = Fault::kNone;
  std::string fault_message;
};

// An exception from a callback ends the transfer and passes through `get`.
struct HttpRequest {
  std::string url;
  uint64_t first_byte = 0;
  int timeout_s = 0;  // For connecting, and for a silence.
  std::function<void(const HttpResponse& so_far, std::string_view bytes)> on_content;
  std::function<void()> on_tick;  // At least once a second, also while nothing arrives; optional.
};

// Keeps its connections open between requests.
class HttpClient {
 public:
  // `token` is sent to the origin of `trusted_url` and nowhere else.
  HttpClient(std::string_view trusted_url, const std::string& token);
  ~HttpClient();

  // Follows redirects.
  HttpResponse get(const HttpRequest& request);

  // Sends no token from now on. Returns whether there was one.
  bool drop_token();

 private:
  class Session;

  std::unique_ptr<Session> session_;
  std::string trusted_origin_;
};

// Percent-encoding; `kept` lists characters to leave besides letters, digits and "-._~".
std::string url_encode(std::string_view text, std::string_view kept);
std::string url_decode(std::string_view text);

}  // namespace stretto
