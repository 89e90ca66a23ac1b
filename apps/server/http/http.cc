// The only file that includes cpp-httplib, which is slow to compile.
#include "server/http/http.h"

#define CPPHTTPLIB_LISTEN_BACKLOG 4096
#include <httplib.h>
#include <sys/resource.h>

#include "base/error.h"

namespace stretto::server {
namespace {

// Longer than clients and proxies keep an idle connection, so that none sends a request on one being closed.
constexpr std::chrono::seconds kKeepAlive{120};

// How long a client that is turned away has to finish sending, and to read its 503.
constexpr std::chrono::milliseconds kRefusalTime{100};

// The library matches routes with std::regex, which recurses on every character.
constexpr size_t kMaxRoutedPathBytes = 256;

// The library hides a connection's socket from its task queue and from its handlers, so these travel with the thread.
thread_local bool is_connection_thread = false;
thread_local socket_t served_socket = INVALID_SOCKET;

// Raises the limit on open files as far as the connections need, and tells how many of them it allows.
int reserve_descriptors(int connections) {
  constexpr rlim_t kOtherFiles = 128;
  constexpr rlim_t kPerConnection = 1 + Signal::kDescriptors;
  const rlim_t needed = kOtherFiles + kPerConnection * connections;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return connections;
  const rlimit wanted{std::min(limit.rlim_max, needed), limit.rlim_max};
  if (limit.rlim_cur < wanted.rlim_cur && setrlimit(RLIMIT_NOFILE, &wanted) == 0) limit = wanted;
  const rlim_t allowed = std::clamp(limit.rlim_cur, kOtherFiles + kPerConnection, needed);
  return static_cast<int>((allowed - kOtherFiles) / kPerConnection);
}

// A count of threads, whose return to zero can be waited for.
class ThreadCount {
 public:
  void add(int change) {
    const std::lock_guard lock(mutex_);
    count_ += change;
    if (count_ == 0) reached_zero_.notify_all();
  }

  int get() const {
    const std::lock_guard lock(mutex_);
    return count_;
  }

  void wait_for_zero() {
    std::unique_lock lock(mutex_);
    reached_zero_.wait(lock, [this] { return count_ == 0; });
  }

 private:
  mutable std::mutex mutex_;
  std::condition_variable reached_zero_;
  int count_ = 0;
};

// In the library's pool a connection can queue behind a long stream, however many threads it may still start.
class ThreadPerConnection final : public httplib::TaskQueue {
 public:
  ThreadPerConnection(int limit, Signal& stopped_accepting) : limit_(limit), stopped_accepting_(stopped_accepting) {}

  // A connection that gets no thread of its own is handled on the accepting one, which only turns it away.
  bool enqueue(std::function<void()> serve) override {
    if (threads_.get() >= limit_ || !start_thread(serve)) serve();
    return true;
  }

  void shutdown() override {
    stopped_accepting_.raise();
    threads_.wait_for_zero();
  }

 private:
  bool start_thread(const std::function<void()>& serve) {
    threads_.add(1);
    try {
      std::thread([this, serve] {
        is_connection_thread = true;
        serve();
        threads_.add(-1);
      }).detach();
      return true;
    } catch (const std::exception&) {
      threads_.add(-1);
      return false;
    }
  }

  int limit_;
  Signal& stopped_accepting_;
  ThreadCount threads_;
};

// A socket whose reads end at a deadline, or when the server stops. The library's own stream times each read, so a
// client that sent a byte now and then could hold its thread, and a drain, for ever.
class Connection final : public httplib::Stream {
 public:
  // The connection counts among the `busy` ones, except while it waits for its client to send.
  Connection(socket_t socket, std::chrono::seconds patience, const Signal& stop, ThreadCount& busy)
      : stream_(socket, patience.count(), 0, patience.count(), 0), patience_(patience), stop_(stop), busy_(busy) {
    busy_.add(1);
  }

  ~Connection() override { busy_.add(-1); }

  // False if no further request comes.
  bool await_request() {
    deadline_ = Clock::now() + kKeepAlive;
    const bool begun = wait_readable();
    deadline_ = Clock::now() + patience_;
    return begun;
  }

  bool wait_readable() const override {
    if (Clock::now() > deadline_) return false;
    if (stream_.is_readable()) return true;
    busy_.add(-1);
    const httplib::detail::scope_exit resume([this] { busy_.add(1); });
    return server::wait_readable(socket(), stop_, deadline_);
  }

  ssize_t read(char* bytes, size_t size) override { return wait_readable() ? stream_.read(bytes, size) : -1; }

  ssize_t write(const char* bytes, size_t size) override { return stream_.write(bytes, size); }
  bool is_readable() const override { return stream_.is_readable(); }
  bool wait_writable() const override { return stream_.wait_writable(); }
  bool is_peer_alive() const override { return stream_.is_peer_alive(); }
  void get_remote_ip_and_port(std::string& ip, int& port) const override { stream_.get_remote_ip_and_port(ip, port); }
  void get_local_ip_and_port(std::string& ip, int& port) const override { stream_.get_local_ip_and_port(ip, port); }
  socket_t socket() const override { return stream_.socket(); }
  time_t duration() const override { return stream_.duration(); }

 private:
  httplib::detail::SocketStream stream_;
  std::chrono::seconds patience_;
  const Signal& stop_;
  ThreadCount& busy_;
  Clock::time_point deadline_;
};

// Every body is JSON whatever it is called (`curl -d` calls it a form), and every response is sent whole.
void simplify(httplib::Request& request) {
  request.headers.erase("Content-Type");
  request.ranges.clear();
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
    close_all();
    if (svr_sock_ != INVALID_SOCKET) httplib::detail::close_socket(svr_sock_);
  }

  void start(HttpHandlers handlers, int max_connections) {
    handlers_ = std::move(handlers);
    new_task_queue = [this, limit = reserve_descriptors(max_connections)] {
      return new ThreadPerConnection(limit, stopped_accepting);
    };
    set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      if (request.method == "POST" && request.path.size() <= kMaxRoutedPathBytes) return HandlerResponse::Unhandled;
      answer(request, response, nullptr);
      return HandlerResponse::Handled;
    });
    Post("[^]*", [this](const httplib::Request& request, httplib::Response& response,
                        const httplib::ContentReader& reader) { answer(request, response, &reader); });
    set_error_handler([this](const httplib::Request& /*request*/, httplib::Response& response) {
      if (response.body.empty()) fill(response, handlers_.refuse(unreadable(response.status)));
    });
    thread_ = std::thread([this] {
      if (!listen_after_bind()) svr_sock_ = INVALID_SOCKET;  // The library has closed it.
    });
    wait_until_ready();
  }

  void close_all() {
    if (!thread_.joinable()) return;
    closing_.raise();
    if (!stopped_accepting.raised()) stop();
    thread_.join();
  }

  std::string address;
  int port = 0;
  ThreadCount busy;
  Signal stopped_accepting;

 private:
  bool process_and_close_socket(socket_t socket) override {
    try {
      if (is_connection_thread) {
        serve(socket);
      } else {
        turn_away(socket);
      }
    } catch (const std::exception&) {
      // Memory ran out with the response under way. Only this connection is lost.
    }
    httplib::detail::shutdown_socket(socket);
    httplib::detail::close_socket(socket);
    return true;
  }

  void serve(socket_t socket) {
    served_socket = socket;
    Connection connection(socket, patience_, closing_, busy);
    while (connection.await_request()) {
      bool closed = false;
      bool understood = false;
      const bool sent = process_request(connection, "", 0, address, port, false, closed, [&](httplib::Request& read) {
        understood = true;
        simplify(read);
      });
      // What is left of an unreadable request must not pass for the next one.
      if (!sent || closed || !understood) return;
    }
  }

  void turn_away(socket_t socket) const {
    const HttpResponse response = handlers_.refuse({503, "the server has too many connections", "", "overloaded"});
    std::string bytes = "HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\n";
    for (const auto& [name, value] : response.headers) bytes += strformat("{}: {}\r\n", name, value);
    bytes += strformat("Content-Type: {}\r\nContent-Length: {}\r\n\r\n{}", response.content_type, response.body.size(),
                       response.body);
    httplib::detail::send_socket(socket, bytes.data(), bytes.size(), MSG_DONTWAIT);
    ::shutdown(socket, SHUT_WR);

    // Closing with bytes unread would reset the connection, and the client might never see the response.
    const Clock::time_point deadline = Clock::now() + kRefusalTime;
    std::array<char, 16384> unread{};
    while (Clock::now() < deadline && wait_readable(socket, closing_, deadline)) {
      if (recv(socket, unread.data(), unread.size(), MSG_DONTWAIT) <= 0) break;
    }
  }

  HttpError unreadable(int status) const {
    if (closing_.raised()) return {503, "the server is shutting down"};
    if (status == 413) return {status, strformat("the request is larger than {} MiB", kMaxBodyBytes >> 20)};
    return {status, strformat("the HTTP request could not be read: {}", httplib::status_message(status))};
  }

  void answer(const httplib::Request& request, httplib::Response& response, const httplib::ContentReader* reader) {
    const auto read_body = [&] {
      STRETTO_CHECK(reader != nullptr);
      std::string body;
      const bool whole = (*reader)([&body](const char* bytes, size_t size) {
        body.append(bytes, size);
        return true;
      });
      if (!whole) throw unreadable(std::max(response.status, 400));
      return body;
    };
    fill(response, handlers_.answer({
                       .method = request.method == "HEAD" ? "GET" : std::string_view(request.method),
                       .path = request.path,
                       .header = [&request](const std::string& name) { return request.get_header_value(name); },
                       .read_body = read_body,
                       .client = Client(served_socket),
                   }));
  }

  std::chrono::seconds patience_;
  HttpHandlers handlers_;
  Signal closing_;
  std::thread thread_;
};

HttpServer::HttpServer(const std::string& host, int port, std::chrono::seconds patience)
    : listener_(std::make_unique<Listener>(host, port, patience)) {}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return listener_->port; }

bool HttpServer::listens_on_loopback() const {
  return listener_->address.starts_with("127.") || listener_->address == "::1";
}

void HttpServer::start(HttpHandlers handlers, int max_connections) {
  listener_->start(std::move(handlers), max_connections);
}

bool HttpServer::serve_until(int descriptor) const {
  return wait_readable(descriptor, listener_->stopped_accepting, std::nullopt);
}

bool HttpServer::idle() const { return listener_->busy.get() == 0; }

void HttpServer::finish() {
  listener_->busy.wait_for_zero();
  listener_->close_all();
}

}  // namespace stretto::server
