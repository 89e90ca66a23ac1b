#include "server/server.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "server/api.h"

namespace stretto::server {
namespace {

// Beyond the connections that a full engine and queue need, there must be some for a 429 or a health check.
constexpr int64_t kSpareConnections = 1024;
constexpr int64_t kMinConnections = 4096;
constexpr int64_t kMaxConnections = 1 << 20;

ServerOptions checked(ServerOptions options) {
  if (options.host.empty()) reject("the host to listen on is empty; 0.0.0.0 is every interface");
  if (options.port > UINT16_MAX) reject("a port is at most {}, not {}", UINT16_MAX, options.port);
  options.access.hosts.push_back(options.host.find(':') == std::string::npos ? options.host : "localhost");
  options.access = Access::normalized(std::move(options.access));
  return options;
}

}  // namespace

Server::Server(ServerOptions options)
    : options_(checked(std::move(options))),
      http_(options_.host, options_.port, std::chrono::seconds(options_.client_timeout_seconds)) {}

void Server::run(EngineCore& engine, int stop_descriptor, const Announce& announce) {
  const ModelInfo& info = engine.info();
  Api api(engine, options_, http_.listens_on_loopback());
  if (!http_.listens_on_loopback() && options_.access.api_key.empty()) {
    log_message(LogLevel::kWarning, "without --api-key, anyone who can reach this address can use the model");
  }
  const bool is_ipv6 = options_.host.find(':') != std::string::npos;
  announce(strformat("Serving {} on {}, with a context of {} tokens and {} at once, at http://{}:{}", info.name,
                     info.device, info.max_context,
                     info.parallel == 1 ? "1 request" : strformat("{} requests", info.parallel),
                     is_ipv6 ? "[" + options_.host + "]" : options_.host, http_.port()));
  const int64_t connections = kSpareConnections + info.parallel + options_.max_queue;
  http_.start({.answer = std::bind_front(&Api::answer, &api), .refuse = std::bind_front(&Api::refuse, &api)},
              static_cast<int>(std::clamp(connections, kMinConnections, kMaxConnections)));

  const bool asked_to_stop = http_.serve_until(stop_descriptor);
  api.drain();
  if (!http_.idle()) announce("Finishing the open requests; a second signal stops at once");
  http_.finish();
  if (!asked_to_stop) fail("the listening socket failed");
}

}  // namespace stretto::server
