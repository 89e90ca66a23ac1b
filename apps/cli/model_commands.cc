// `info` and `quantize`: the commands that run no requests.
#include <functional>

#include "base/error.h"
#include "base/home.h"
#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/status_line.h"

namespace stretto::cli {
namespace {

ModelInfo inspect_with_progress(EngineOptions options) {
  StatusLine status;
  options.on_progress = std::bind_front(&StatusLine::show_file, &status);
  return inspect(options);
}

std::string format_parameters(uint64_t parameters) {
  const auto count = static_cast<double>(parameters);
  return count >= 1e9 ? strformat("{:.1f} billion", count / 1e9) : strformat("{:.1f} million", count / 1e6);
}

std::string as_table(const ModelInfo& model) {
  std::string table;
  const auto add = [&](std::string_view name, const std::string& value) {
    table += strformat("{:<12}{}\n", name, value);
  };
  add("Model", model.name);
  add("Family", model.family);
  add("Methods", join(model.methods, ", "));
  add("Input", model.takes_images ? "text, images" : "text");
  add("Parameters", format_parameters(model.parameters));
  add("Shape", strformat("{} layers of width {}, vocabulary of {}", model.layers, model.hidden_size, model.vocab_size));
  add("Context", strformat("{} tokens", model.max_context));
  add("Memory", strformat("{} of weights, and up to {} of cache per 1,000 tokens", format_bytes(model.weight_bytes),
                          format_bytes(1000 * model.cache_bytes_per_token)));
  if (!model.device.empty()) add("Device", model.device);
  add("Fits", strformat("{}: {} is free", model.fits ? "yes" : "no", format_bytes(model.free_bytes)));
  return table;
}

}  // namespace

int run(const InfoCommand& command) {
  const ModelInfo model = inspect_with_progress(command.engine);
  if (command.json) {
    Output::results().write_json_line(to_json(model));
  } else {
    Output::results().write_text(as_table(model));
  }
  return kExitSuccess;
}

int run(const QuantizeCommand& command) {
  const InterruptScope interruptible;
  StatusLine status;
  EngineOptions options = command.engine;
  options.on_progress = [&](std::string_view file, uint64_t done_bytes, uint64_t total_bytes) {
    // Unwinding removes the unfinished folder, which dying by the signal would leave behind.
    if (interrupted()) fail("interrupted; {} was not written", command.output);
    status.show_file(file, done_bytes, total_bytes);
  };
  write_quantized_model(options, expand_home(command.output).string());
  status.clear();
  Output::messages().write_text(strformat("Wrote {}\n", command.output));
  return kExitSuccess;
}

}  // namespace stretto::cli
