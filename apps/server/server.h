// An OpenAI-compatible HTTP server on the public API. docs/server.md describes it.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "server/http/access.h"
#include "server/http/http.h"
#include "stretto/engine.h"

namespace stretto::server {

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8080;  // 0 picks a free one.
  AccessRules access;
  int client_timeout_seconds = 60;
  std::string model_name;       // In replies; empty is the model's own.
  std::string defaults = "{}";  // The engine's request_defaults.
  int max_queue = 256;          // The engine's too.
};

// Takes a line for the operator, from any thread.
using Log = std::function<void(std::string_view line)>;

class Server {
 public:
  // Takes the port at once, so that a clash is reported before a model has loaded.
  explicit Server(ServerOptions options);

  // Serves until `should_stop`, then turns new requests away and returns once the others have been answered.
  void run(Engine& engine, const std::function<bool()>& should_stop, const Log& log);

 private:
  ServerOptions options_;
  HttpServer http_;
};

}  // namespace stretto::server
