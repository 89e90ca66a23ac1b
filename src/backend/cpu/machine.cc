#include "backend/cpu/machine.h"

#include "backend/cpu/system.h"
#include "base/error.h"

namespace stretto::cpu {
namespace {

constexpr int kMaxThreads = 4096;

// Beside quantized weights, the error of an F16 cache is lost in theirs. Beside unquantized ones it would be the
// largest.
FloatType choose_kv_type(const BackendOptions& options) {
  switch (options.kv_cache) {
    case KvFormat::kAuto: return options.quantized_weights ? FloatType::kF16 : FloatType::kF32;
    case KvFormat::kF32: return FloatType::kF32;
    case KvFormat::kF16: return FloatType::kF16;
    case KvFormat::kBf16:
    case KvFormat::kFp8: break;
  }
  reject("kv_cache {} needs a GPU; on the CPU it is f32 or f16", options.kv_cache == KvFormat::kFp8 ? "fp8" : "bf16");
}

}  // namespace

int thread_count(int requested) {
  if (requested < 0 || requested > kMaxThreads) {
    reject("the thread count must be from 0 to {}, not {}", kMaxThreads, requested);
  }
  return requested > 0 ? requested : usable_cores();
}

Machine::Machine(const BackendOptions& options, std::string_view simd_target)
    : kv_type(choose_kv_type(options)),
      kernels(select_kernels(simd_target)),
      pool(thread_count(options.threads)),
      thread_scratch(pool.size()) {
  if (options.fp8_activations) reject("activations fp8 needs a GPU; on the CPU it is auto");
}

}  // namespace stretto::cpu
