#include <cstdlib>
#include <functional>
#include <utility>

#include "base/error.h"
#include "cli/interrupt.h"
#include "cli/request.h"
#include "cli/status_line.h"
#include "engine/engine_core.h"

namespace stretto::cli {
namespace {

EngineCore load_core(EngineOptions options) {
  StatusLine status;
  options.on_progress = std::bind_front(&StatusLine::show_file, &status);
  return EngineCore(options);
}

}  // namespace

int run(const ServeCommand& command) {
  server::ServerOptions options = command.server;
  if (const char* key = std::getenv("STRETTO_API_KEY"); key != nullptr && options.access.api_key.empty()) {
    if (*key == '\0') reject("STRETTO_API_KEY is set but empty");
    options.access.api_key = key;
  }
  EngineOptions engine_options = with_defaults(command.engine, command.request);
  engine_options.max_queue = options.max_queue;

  server::Server server(std::move(options));
  EngineCore engine = load_core(std::move(engine_options));
  const InterruptScope interruptible;
  server.run(engine, interruption_descriptor(),
             [](std::string_view line) { Output::messages().write_text(strformat("{}\n", line)); });
  dismiss_interruption();
  return kExitSuccess;
}

}  // namespace stretto::cli
