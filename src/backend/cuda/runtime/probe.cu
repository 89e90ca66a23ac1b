#include "backend/cuda/runtime/probe.h"

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kBlocksPerSm = 4;

// The write never happens, but the compiler cannot know.
__global__ void read_kernel(uint4* data, size_t count) {
  uint32_t seen = 0;
#pragma unroll 4
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    const uint4 value = __ldcs(data + i);
    seen |= value.x | value.y | value.z | value.w;
  }
  if (seen == ~0U) data->x = 0;
}

}  // namespace

Device find_device(bool portable) {
  int index = 0;
  cudaDeviceProp properties{};
  check(cudaGetDevice(&index), "find a GPU");
  check(cudaGetDeviceProperties(&properties, index), "find a GPU");
  if (properties.major < 8) {
    fail("{} has compute capability {}.{}; 8.0 or more is needed", properties.name, properties.major, properties.minor);
  }
  cudaFuncAttributes compiled{};
  check(cudaFuncGetAttributes(&compiled, read_kernel), "load this build's kernels");
  const bool hopper = !portable && properties.major == 9 && compiled.ptxVersion == 90;
  return {.name = properties.name,
          .sm_count = properties.multiProcessorCount,
          .shared_bytes = portable ? kPortableSharedBytes : static_cast<int>(properties.sharedMemPerBlockOptin),
          .sm_shared_bytes = static_cast<int>(properties.sharedMemPerMultiprocessor),
          .hopper = hopper};
}

double measure_read_bandwidth(const Device& device, cudaStream_t stream) {
  constexpr size_t kMaxBytes = size_t{4} << 30;
  constexpr int kTrials = 5;
  const size_t count = std::min(kMaxBytes, free_device_bytes() / 2) / sizeof(uint4);
  const Buffer memory = allocate_device(count * sizeof(uint4));
  check(cudaMemsetAsync(memory.get(), 0x5A, count * sizeof(uint4), stream), "clear memory");
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    read_kernel<<<device.sm_count * kBlocksPerSm, kThreads, 0, stream>>>(reinterpret_cast<uint4*>(memory.get()), count);
    check(cudaGetLastError(), "read memory");
    check(cudaStreamSynchronize(stream), "read memory");
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, count * sizeof(uint4) / time.count());
  }
  return best;
}

}  // namespace stretto::cuda
