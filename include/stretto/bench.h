// Times a model's passes and methods, beside the limit that the device's read bandwidth sets.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "stretto/engine.h"

namespace stretto {

struct BenchOptions {
  EngineOptions engine;  // Its `model` is empty when there is a shape.
  std::string shape;     // A published shape, to be filled with random weights.
  int layers = 0;        // Cuts the shape down; 0 keeps all.
  int experts = 0;       // Limits the shape's routers to this many experts; 0 leaves all.

  // Of "passes", "prefill", "steps", "speculation" and "methods". Empty is those that suit the model.
  std::vector<std::string> sections;
  std::vector<int> contexts = {1024};
  std::vector<int> rows = {1, 8, 16, 32};
  int prefill = 512;
  int repeats = 10;  // Timed passes behind each median.

  std::vector<int> requests = {1};
  std::vector<double> acceptances = {0, 0.5, 0.85};
  int tokens = 512;    // In each reply of "speculation" and, at most, of "methods".
  std::string prompt;  // For "methods"; empty is a text to edit.

  std::function<void(std::string_view)> on_status;
};

struct BenchReport {
  std::string text;
  std::string json;  // One line.
};

BenchReport run_bench(const BenchOptions& options);

}  // namespace stretto
