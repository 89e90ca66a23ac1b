#include <cstdlib>

#include "base/error.h"
#include "cli/interrupt.h"
#include "cli/request.h"
#include "cli/status_line.h"

namespace stretto::cli {

int run(const ServeCommand& command) {
  server::ServerOptions options = command.server;
  if (const char* key = std::getenv("STRETTO_API_KEY"); key != nullptr && options.access.api_key.empty()) {
    if (*key == '\0') reject("STRETTO_API_KEY is set but empty");
    options.access.api_key = key;
  }
  EngineOptions engine_options = with_defaults(command.engine, command.request);
  options.defaults = engine_options.request_defaults;
  engine_options.max_queue = options.max_queue;

  server::Server server(std::move(options));
  Engine engine = load_engine(std::move(engine_options));
  const InterruptScope interruptible;
  server.run(engine, interrupted,
             [](std::string_view line) { Output::messages().write_text(strformat("{}\n", line)); });
  dismiss_interruption();
  return kExitSuccess;
}

}  // namespace stretto::cli
