#include "backend/cuda/runtime/device.h"

#include <algorithm>
#include <array>

#include "backend/cpu/system.h"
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
  if (options.kv_cache == KvFormat::kF32 || options.kv_cache == KvFormat::kF16) {
    reject("kv_cache must be auto, bf16 or fp8 on a GPU; f32 and f16 are for the CPU");
  }
  if (options.fp8_activations && !device.hopper) {
    reject("activations 'fp8' needs the Hopper kernels, and {} runs the sm_80 kernels", device.name);
  }
  device.fp8_kv = options.kv_cache == KvFormat::kFp8;
  device.fp8_activations = options.fp8_activations;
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
  int index = 0;
  int integrated = 0;
  check(cudaGetDevice(&index), "find a GPU");
  check(cudaDeviceGetAttribute(&integrated, cudaDevAttrIntegrated, index), "find a GPU");
  // A GPU that shares the system's memory counts the page cache as used, although the cache would give way.
  return integrated != 0 ? std::max(free, cpu::available_memory()) : free;
}

}  // namespace stretto::cuda
