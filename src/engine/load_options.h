// Every option for loading a model, declared once. Flags, the JSON of the C API and the checks all come from here, and
// the defaults are those of EngineOptions.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "backend/options.h"
#include "stretto/engine.h"

namespace stretto {

// A command that takes the options of one level also takes those of the levels before it.
enum class LoadLevel {
  kFiles,    // Which weights, and in what format: enough for `quantize`.
  kMemory,   // What they take on which device: enough for `info`.
  kRunning,  // One request at a time.
  kServing,  // Many at once.
};

struct LoadOption {
  std::string_view name;   // In JSON and Python.
  std::string_view flags;  // On the command line, separated by commas; empty if the commands declare it themselves.
  LoadLevel level;
  std::variant<std::string EngineOptions::*, int EngineOptions::*, uint64_t EngineOptions::*, bool EngineOptions::*>
      field;
  std::string_view help;
  int max = 0;  // Of an int.
};

std::span<const LoadOption> load_options();

// Refuses a value that is out of range or not among an option's choices.
void check_load_options(const EngineOptions& options);

// From a JSON object of options by name.
EngineOptions read_load_options(std::string_view json);

BackendOptions backend_options(const EngineOptions& options, bool quantized_weights);

}  // namespace stretto
