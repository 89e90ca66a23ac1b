// An HTTP server that speaks OpenAI's and Anthropic's APIs. docs/server.md describes it.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "server/http/access.h"
#include "server/http/http.h"

namespace stretto {
class EngineCore;
}  // namespace stretto

namespace stretto::server {

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8080;  // 0 picks a free one.
  AccessRules access;
  int client_timeout_seconds = 60;
  std::string model_name;  // In replies; empty is the model's own.
  int max_queue = 256;     // The engine's too.
};

// Takes a line that the operator sees at every log level.
using Announce = std::function<void(std::string_view line)>;

class Server {
 public:
  // Takes the port at once, so that a clash is reported before a model has loaded.
  explicit Server(ServerOptions options);

  // Serves until `stop_descriptor` is readable. Then it turns new requests away, and returns once the others have
  // been answered.
  void run(EngineCore& engine, int stop_descriptor, const Announce& announce);

 private:
  ServerOptions options_;
  HttpServer http_;
};

}  // namespace stretto::server
