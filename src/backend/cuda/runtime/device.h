// The GPU, its errors and its memory.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <string>

#include "backend/buffer.h"
#include "backend/options.h"
#include "base/rounding.h"

namespace stretto::cuda {

// The most shared memory that a block may ask for on every supported GPU.
inline constexpr int kPortableSharedBytes = 99 * 1024;

struct Device {
  std::string name;
  int sm_count = 0;
  int shared_bytes = 0;     // The most for one block.
  int sm_shared_bytes = 0;  // For all the blocks on an SM.
  bool hopper = false;      // Whether to use sm_90a: wgmma, bulk copies and dependent launch.
  bool racecheck = false;   // Whether to synchronize in the slower ways that compute-sanitizer's racecheck can follow.
  bool fp8_kv = false;      // Whether the KV cache holds FP8 rather than BF16.
  bool fp8_activations = false;  // Whether matmuls with FP8 weights round their rows to FP8 too.
};

// Notes in `device` what the options choose, and refuses what it cannot do.
void apply_options(const BackendOptions& options, Device& device);

// Throws an Error that names `action` unless `status` is success. Its code is kDeviceFailed if the error is sticky.
void check(cudaError_t status, const char* action);

Buffer allocate_device(size_t bytes);
Buffer allocate_pinned(size_t bytes);  // Host memory that kernels can reach at the same address.
size_t free_device_bytes();

}  // namespace stretto::cuda
