// How a back end is opened. A back end refuses a choice that it cannot honour.
#pragma once

#include <cstdint>

namespace stretto {

enum class KvFormat : uint8_t { kAuto, kF32, kF16, kBf16, kFp8 };

struct BackendOptions {
  int threads = 0;  // On the CPU; 0 is one for each core that the process may use.
  KvFormat kv_cache = KvFormat::kAuto;
  bool quantized_weights = false;  // The format that kAuto stands for may depend on this.
  bool fp8_activations = false;
};

}  // namespace stretto
