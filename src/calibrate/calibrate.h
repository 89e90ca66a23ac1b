// int4-calibrated: 4-bit weights that are rounded for the inputs that some text gives them. It runs on the CPU, and its
// result depends on the instruction set but not on the thread count.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "base/token.h"
#include "checkpoint/config.h"
#include "checkpoint/quantize/quantize.h"

namespace stretto::calibrate {

// Changes whenever the same inputs would give another result, so that cached results are made again.
inline constexpr int kRecipeVersion = 2;

struct Job {
  std::filesystem::path folder;  // An unquantized checkpoint.
  Config config;
  std::vector<Token> text;    // If empty, the model writes its own.
  std::vector<Token> prefix;  // What the tokenizer puts before every text, such as a BOS token.
  int threads = 0;
  ProgressCallback on_progress;  // May be empty.
};

CalibratedModules calibrate(const Job& job);

}  // namespace stretto::calibrate
