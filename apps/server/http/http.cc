// The only file that includes cpp-httplib, which is slow to compile.
#include "server/http/http.h"

#define CPPHTTPLIB_LISTEN_BACKLOG 4096
// How often an idle connection looks whether the server has stopped.
#define CPPHTTPLIB_KEEPALIVE_TIMEOUT_CHECK_INTERVAL_USECOND 200000
#include <httplib.h>
#include <sys/resource.h>

#include "base/error.h"
#include "server/responses.h"

namespace stretto::server {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than clients and proxies keep an idle connection, so that none sends a request on one being closed.
constexpr time_t kKeepAliveSeconds = 120;

// The library matches routes with std::regex, which recurses on every character.
constexpr size_t kMaxRoutedPathBytes = 256;

// Raises the limit on open files as far as the connections need, and tells how many of them it allows.
int reserve_descriptors() {
  constexpr rlim_t kOtherFiles = 128;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return kMaxConnections;
  const rlimit wanted{std::min(limit.rlim_max, kMaxConnections + kOtherFiles), limit.rlim_max};
  if (limit.rlim_cur < wanted.rlim_cur && setrlimit(RLIMIT_NOFILE, &wanted) == 0) limit = wanted;
  return static_cast<int>(std::clamp(limit.rlim_cur, kOtherFiles + 1, kMaxConnections + kOtherFiles) - kOtherFiles);
}

// In the library's pool a connection can queue behind a long stream, however many threads it may still start.
class ThreadPerConnection final : public httplib::TaskQueue {
 public:
  bool enqueue(std::function<void()> serve) override {
    std::unique_lock lock(mutex_);
    ended_.wait(lock, [this] { return running_ < limit_; });
    try {
      std::thread([this, serve = std::move(serve)] {
        serve();
        const std::lock_guard guard(mutex_);
        --running_;
        ended_.notify_all();
      }).detach();
    } catch (const std::system_error&) {
      return false;
    }
    ++running_;
    return true;
  }

  void shutdown() override {
    std::unique_lock lock(mutex_);
    ended_.wait(lock, [this] { return running_ == 0; });
  }

 private:
  const int limit_ = reserve_descriptors();
  std::mutex mutex_;
  std::condition_variable ended_;
  int running_ = 0;
};

// The library times each read, so a client that sends a byte now and then could hold its thread for ever.
class StreamWithDeadline final : public httplib::Stream {
 public:
  StreamWithDeadline(httplib::Stream& stream, Clock::time_point deadline) : stream_(stream), deadline_(deadline) {}

  ssize_t read(char* bytes, size_t size) override { return Clock::now() > deadline_ ? -1 : stream_.read(bytes, size); }

  ssize_t write(const char* bytes, size_t size) override { return stream_.write(bytes, size); }
  bool is_readable() const override { return stream_.is_readable(); }
  bool wait_readable() const override { return stream_.wait_readable(); }
  bool wait_writable() const override { return stream_.wait_writable(); }
  bool is_peer_alive() const override { return stream_.is_peer_alive(); }
  void get_remote_ip_and_port(std::string& ip, int& port) const override { stream_.get_remote_ip_and_port(ip, port); }
  void get_local_ip_and_port(std::string& ip, int& port) const override { stream_.get_local_ip_and_port(ip, port); }
  socket_t socket() const override { return stream_.socket(); }
  time_t duration() const override { return stream_.duration(); }

 private:
  httplib::Stream& stream_;
  Clock::time_point deadline_;
};

// Every body is JSON whatever it is called (`curl -d` calls it a form), and every response is sent whole.
void simplify(httplib::Request& request) {
  request.headers.erase("Content-Type");
  request.ranges.clear();
}

HttpError protocol_error(int status) {
  if (status == 413) return {status, strformat("the request is larger than {} MiB", kMaxBodyBytes >> 20)};
  return {status, strformat("the HTTP request could not be read: {}", httplib::status_message(status))};
}

void fill(httplib::Response& out, HttpResponse response) {
  out.status = response.status;
  for (const auto& [name, value] : response.headers) out.set_header(name, value);  // Drops any with a line break.
  if (response.stream) {
    out.set_chunked_content_provider(
        response.content_type, [stream = std::move(response.stream)](size_t /*offset*/, httplib::DataSink& sink) {
          stream([&sink](std::string_view bytes) { return bytes.empty() || sink.write(bytes.data(), bytes.size()); });
          sink.done();
          return true;
        });
  } else if (!response.body.empty()) {
    out.set_content(std::move(response.body), response.content_type);
  }
}

}  // namespace

class HttpServer::Listener final : public httplib::Server {
 public:
  Listener(const std::string& host, int wanted_port, std::chrono::seconds patience) : patience_(patience) {
    new_task_queue = [] { return new ThreadPerConnection; };
    set_tcp_nodelay(true);
    set_payload_max_length(kMaxBodyBytes);
    // The default, SO_REUSEPORT, would let a second server take half of this one's clients without a word.
    set_socket_options([](socket_t socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });

    errno = 0;
    if (!bind_to_port(host, wanted_port)) {
      const bool from_bind = errno == EADDRINUSE || errno == EACCES || errno == EADDRNOTAVAIL;
      fail("cannot listen on {} port {}: {}", host, wanted_port,
           from_bind ? std::generic_category().message(errno) : "no such address");
    }
    httplib::detail::get_local_ip_and_port(svr_sock_, address, port);
  }

  ~Listener() override {
    finish();
    if (svr_sock_ != INVALID_SOCKET) httplib::detail::close_socket(svr_sock_);
  }

  void start(HttpHandler handler) {
    handler_ = std::move(handler);
    set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      if (request.method == "POST" && request.path.size() <= kMaxRoutedPathBytes) return HandlerResponse::Unhandled;
      answer(request, response, nullptr);
      return HandlerResponse::Handled;
    });
    Post("[^]*", [this](const httplib::Request& request, httplib::Response& response,
                        const httplib::ContentReader& reader) { answer(request, response, &reader); });
    set_error_handler([](const httplib::Request& /*request*/, httplib::Response& response) {
      if (response.body.empty()) fill(response, error_response(protocol_error(response.status)));
    });
    thread_ = std::thread([this] {
      if (!listen_after_bind()) svr_sock_ = INVALID_SOCKET;  // The library has closed it.
    });
    wait_until_ready();
  }

  void finish() {
    if (!thread_.joinable()) return;
    stop();
    thread_.join();
  }

  std::string address;
  int port = 0;
  std::atomic<int> open_requests = 0;

 private:
  bool process_and_close_socket(socket_t socket) override {
    const auto exchange = [this](httplib::Stream& stream, bool last, bool& closed) {
      StreamWithDeadline timed(stream, Clock::now() + patience_);
      ++open_requests;
      bool sent = false;
      try {
        bool understood = false;
        sent = process_request(timed, "", 0, address, port, last, closed, [&](httplib::Request& request) {
          understood = true;
          simplify(request);
        });
        closed |= !understood;  // What is left of an unreadable request must not pass for the next one.
      } catch (const std::exception&) {
        closed = true;  // Out of memory with the response under way: only this connection is lost.
      }
      --open_requests;
      return sent;
    };
    const bool ended_well = httplib::detail::process_server_socket(
        svr_sock_, socket, SIZE_MAX, kKeepAliveSeconds, patience_.count(), 0, patience_.count(), 0, exchange);
    httplib::detail::shutdown_socket(socket);
    httplib::detail::close_socket(socket);
    return ended_well;
  }

  void answer(const httplib::Request& request, httplib::Response& response, const httplib::ContentReader* reader) {
    const auto read_body = [&] {
      STRETTO_CHECK(reader != nullptr);
      std::string body;
      const bool whole = (*reader)([&body](const char* bytes, size_t size) {
        body.append(bytes, size);
        return true;
      });
      if (!whole) throw protocol_error(std::max(response.status, 400));
      return body;
    };
    fill(response, handler_({
                       .method = request.method == "HEAD" ? "GET" : std::string_view(request.method),
                       .path = request.path,
                       .header = [&request](const std::string& name) { return request.get_header_value(name); },
                       .read_body = read_body,
                       .client_left = request.is_connection_closed,
                   }));
  }

  std::chrono::seconds patience_;
  HttpHandler handler_;
  std::thread thread_;
};

HttpServer::HttpServer(const std::string& host, int port, std::chrono::seconds patience)
    : listener_(std::make_unique<Listener>(host, port, patience)) {}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return listener_->port; }

bool HttpServer::listens_on_loopback() const {
  return listener_->address.starts_with("127.") || listener_->address == "::1";
}

void HttpServer::start(HttpHandler handler) { listener_->start(std::move(handler)); }

bool HttpServer::accepting() const { return listener_->is_running(); }

bool HttpServer::idle() const { return listener_->open_requests == 0; }

void HttpServer::stop() { listener_->finish(); }

}  // namespace stretto::server
