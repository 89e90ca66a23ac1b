#include "backend/cuda/runtime/device.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace stretto::cuda {
namespace {

// These errors ruin the CUDA context: every later call fails, until the process ends.
bool is_sticky(cudaError_t status) {
  constexpr std::array kSticky = {
      cudaErrorIllegalAddress, cudaErrorMisalignedAddress,  cudaErrorInvalidAddressSpace, cudaErrorIllegalInstruction,
      cudaErrorInvalidPc,      cudaErrorHardwareStackError, cudaErrorLaunchFailure,       cudaErrorLaunchTimeout,
      cudaErrorAssert,         cudaErrorECCUncorrectable,   cudaErrorNvlinkUncorrectable, cudaErrorContextIsDestroyed,
      cudaErrorUnknown};
  return std::ranges::find(kSticky, status) != kSticky.end();
}

}  // namespace

void apply_options(const BackendOptions& options, Device& device) {
  if (options.kv_cache != KvFormat::kAuto && options.kv_cache != KvFormat::kBf16) {
    reject("kv_cache must be auto or bf16 on {}", device.name);
  }
  if (options.fp8_activations) reject("activations 'fp8' is not supported on {}", device.name);
}

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Lets later calls succeed, if the device is still sound.
  throw Error(ErrorKind::kFailure, strformat("CUDA could not {}: {}", action, cudaGetErrorString(status)), {},
              is_sticky(status) ? ErrorCode::kDeviceFailed : ErrorCode::kOther);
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
