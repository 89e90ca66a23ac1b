#include "checkpoint/hub/http.h"

#include <curl/curl.h>

#include <array>
#include <charconv>
#include <exception>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "checkpoint/hub/settings.h"
#include "checkpoint/hub/system_library.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

using Fault = HttpResponse::Fault;

constexpr int kMaxRedirects = 20;
constexpr size_t kMaxIgnoredBytes = 1 << 20;  // Headers, and the page that comes with an error or a redirect.
constexpr long kReceiveBufferBytes = 512 << 10;

class Curl {
  Curl() {
    if (global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) fail("libcurl could not start");
  }

  const SystemLibrary library_{"libcurl", {"libcurl.so.4", "libcurl-gnutls.so.4", "libcurl.4.dylib"}, "libcurl4"};

 public:
  static const Curl& get() {
    static const Curl curl;
    return curl;
  }

#define STRETTO_CURL_FUNCTION(name) \
  decltype(curl_##name)* const name = library_.find<decltype(curl_##name)>("curl_" #name)
  STRETTO_CURL_FUNCTION(global_init);
  STRETTO_CURL_FUNCTION(easy_init);
  STRETTO_CURL_FUNCTION(easy_cleanup);
  STRETTO_CURL_FUNCTION(easy_setopt);
  STRETTO_CURL_FUNCTION(easy_perform);
  STRETTO_CURL_FUNCTION(easy_getinfo);
  STRETTO_CURL_FUNCTION(easy_strerror);
};

// "https://host:port".
std::string origin_of(std::string_view url) {
  return lower_case(url.substr(0, url.find_first_of("/?#", url.find("://") + 3)));
}

Fault classify(CURLcode code) {
  switch (code) {
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT: return Fault::kUnreachable;
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM: return Fault::kInterrupted;
    default: return Fault::kPermanent;
  }
}

// One exchange, as libcurl's callbacks see it.
struct Transfer {
  static size_t on_header(char* data, size_t /*one*/, size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    return transfer.guard([&] { transfer.add_header({data, size}); }) && transfer.ignore(size) ? size : 0;
  }

  static size_t on_body(char* data, size_t /*one*/, size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    if (!transfer.response.has_content()) return transfer.ignore(size) ? size : 0;
    return transfer.guard([&] { transfer.request.on_content(transfer.response, {data, size}); }) ? size : 0;
  }

  static int on_tick(void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    auto& transfer = *static_cast<Transfer*>(self);
    return !transfer.request.on_tick || transfer.guard(transfer.request.on_tick) ? 0 : 1;
  }

  void add_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      response = {};
      const std::string_view code = line.substr(line.find(' ') + 1);
      std::from_chars(code.data(), code.data() + code.size(), response.status);
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      response.headers[lower_case(line.substr(0, colon))] = trim(line.substr(colon + 1));
    }
  }

  bool ignore(size_t size) { return (ignored_bytes += size) <= kMaxIgnoredBytes; }

  // Exceptions must not unwind through C.
  bool guard(const std::function<void()>& action) {
    try {
      if (!thrown) action();
    } catch (...) {
      thrown = std::current_exception();
    }
    return !thrown;
  }

  const HttpRequest& request;
  HttpResponse response;
  size_t ignored_bytes = 0;
  std::exception_ptr thrown;
};

}  // namespace

class HttpClient::Session {
 public:
  explicit Session(const std::string& token)
      : handle_(curl_.easy_init(), curl_.easy_cleanup),
        authorization_(token.empty() ? "" : "Authorization: Bearer " + token) {
    if (!handle_) fail("libcurl could not start");
    set(CURLOPT_USERAGENT, "stretto");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    set(CURLOPT_BUFFERSIZE, kReceiveBufferBytes);
    set(CURLOPT_ERRORBUFFER, error_.data());
    set(CURLOPT_HEADERFUNCTION, &Transfer::on_header);
    set(CURLOPT_WRITEFUNCTION, &Transfer::on_body);
    set(CURLOPT_XFERINFOFUNCTION, &Transfer::on_tick);
    const std::string bundle = environment_value({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
    const std::string folder = environment_value({"SSL_CERT_DIR"});
    if (!bundle.empty()) set(CURLOPT_CAINFO, bundle.c_str());
    if (!folder.empty()) set(CURLOPT_CAPATH, folder.c_str());
  }

  HttpResponse exchange(const HttpRequest& request, const std::string& url, bool trusted) {
    Transfer transfer{request};
    curl_slist authorization{authorization_.data(), nullptr};
    const std::string range = strformat("{}-", request.first_byte);
    // libcurl reads every other proxy variable itself.
    const std::string proxy = url.starts_with("http:") ? environment_value({"http_proxy", "HTTP_PROXY"}) : "";
    set(CURLOPT_URL, url.c_str());
    set(CURLOPT_PROXY, proxy.empty() ? nullptr : proxy.c_str());
    set(CURLOPT_HTTPHEADER, trusted && !authorization_.empty() ? &authorization : nullptr);
    set(CURLOPT_RANGE, request.first_byte > 0 ? range.c_str() : nullptr);
    for (const CURLoption limit : {CURLOPT_CONNECTTIMEOUT, CURLOPT_LOW_SPEED_TIME}) set(limit, long{request.timeout_s});
    for (const CURLoption self : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA}) set(self, &transfer);
    error_[0] = '\0';

    const CURLcode code = curl_.easy_perform(handle_.get());
    if (transfer.thrown) std::rethrow_exception(transfer.thrown);
    if (code != CURLE_OK) {
      const bool never_answered = code == CURLE_OPERATION_TIMEDOUT && transfer.response.status == 0;
      transfer.response.fault = never_answered ? Fault::kUnreachable : classify(code);
      transfer.response.fault_message = printable(error_[0] != '\0' ? error_.data() : curl_.easy_strerror(code));
    }
    return std::move(transfer.response);
  }

  bool drop_token() { return !std::exchange(authorization_, "").empty(); }

  // Where the last response points, as a full URL; empty if nowhere.
  std::string redirect_url() const {
    const char* url = nullptr;
    curl_.easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &url);
    return url == nullptr ? "" : url;
  }

 private:
  template <class T>
  void set(CURLoption option, T value) {
    curl_.easy_setopt(handle_.get(), option, value);
  }

  const Curl& curl_ = Curl::get();
  std::array<char, CURL_ERROR_SIZE> error_{};
  std::unique_ptr<CURL, void (*)(CURL*)> handle_;
  std::string authorization_;
};

std::string HttpResponse::header(const std::string& lower_case_name) const {
  const auto found = headers.find(lower_case_name);
  return found == headers.end() ? "" : found->second;
}

HttpClient::HttpClient(std::string_view trusted_url, const std::string& token)
    : session_(std::make_unique<Session>(token)), trusted_origin_(origin_of(trusted_url)) {}

HttpClient::~HttpClient() = default;

bool HttpClient::drop_token() { return session_->drop_token(); }

HttpResponse HttpClient::get(const HttpRequest& request) {
  std::string url = request.url;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    if (!url.starts_with("https://") && !(url.starts_with("http://") && trusted_origin_.starts_with("http://"))) {
      return {.fault = Fault::kPermanent, .fault_message = "the server pointed to an address that is not HTTPS"};
    }
    HttpResponse response = session_->exchange(request, url, origin_of(url) == trusted_origin_);
    url = session_->redirect_url();
    if (response.fault != Fault::kNone || response.status / 100 != 3 || url.empty()) return response;
  }
  return {.fault = Fault::kPermanent, .fault_message = "too many redirects"};
}

std::string url_encode(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (const char letter : text) {
    const bool plain = is_name_character(letter) || letter == '~' || kept.find(letter) != std::string_view::npos;
    encoded += plain ? std::string(1, letter) : strformat("%{:02X}", static_cast<unsigned char>(letter));
  }
  return encoded;
}

std::string url_decode(std::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    unsigned char byte = 0;
    const char* digits = text.data() + at + 1;
    const bool escaped =
        text[at] == '%' && at + 2 < text.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += escaped ? static_cast<char>(byte) : text[at];
    if (escaped) at += 2;
  }
  return decoded;
}

}  // namespace stretto
