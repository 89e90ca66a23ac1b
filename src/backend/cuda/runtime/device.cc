#include "backend/cuda/runtime/device.h"

#include <algorithm>

#include "base/error.h"

namespace stretto::cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Lets later calls succeed, if the device is still sound.
  fail("CUDA could not {}: {}", action, cudaGetErrorString(status));
}

Buffer allocate_device(size_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail("the GPU is out of memory: {} more are needed and {} are free", format_bytes(bytes),
         format_bytes(free_device_bytes()));
  }
  check(status, "allocate memory");
  return {static_cast<std::byte*>(memory), [](std::byte* data) { cudaFree(data); }};
}

Buffer allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "allocate pinned host memory");
  return {static_cast<std::byte*>(memory), [](std::byte* data) { cudaFreeHost(data); }};
}

size_t free_device_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "tell how much memory is free");
  return free;
}

}  // namespace stretto::cuda
