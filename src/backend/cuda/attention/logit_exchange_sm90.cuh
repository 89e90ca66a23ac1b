// Where the two blocks of a cluster take half of a head each, both need the sum of their logits. Each thread trades
// with the one that has the same queries and keys in the other block.
#pragma once

#include "backend/cuda/attention/tile.cuh"
#include "backend/cuda/runtime/ptx_sm90.cuh"

namespace stretto::cuda {

// For each warp that multiplies.
struct ExchangeBarriers {
  static constexpr int kWarps = 2 * kWarpgroupThreads / kWarpSize;
  uint64_t full[kWarps];  // The other warp's logits have arrived.
  uint64_t free[kWarps];  // The other warp has read this one's.
};

// `buffer` has room for one step's logits of the other block.
template <class L>
class LogitExchange {
 public:
  __device__ LogitExchange(uint32_t buffer, ExchangeBarriers& barriers)
      : own_(buffer + threadIdx.x * 16), full_(shared_address(&barriers.full[threadIdx.x / kWarpSize])) {}

  // All threads call this ahead of the ring's own initialization, which shows the barriers to the other block.
  __device__ static void initialize(ExchangeBarriers& barriers) {
    if (threadIdx.x >= ExchangeBarriers::kWarps) return;
    init_barrier(shared_address(&barriers.full[threadIdx.x]), 1);
    init_barrier(shared_address(&barriers.free[threadIdx.x]), 1);
  }

  __device__ __forceinline__ void add_other_half(QueryWarp<L>& warp) {
    const int other = blockIdx.x % 2 ^ 1;
    const uint32_t free = full_ + offsetof(ExchangeBarriers, free);
    const uint32_t to = address_in_block(own_, other);
    const uint32_t others_full = address_in_block(full_, other);
    await_phase(free, parity_ ^ 1);
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      store_in_cluster(to + group * kGroupBytes, warp.logits[group], others_full);
    if (elect_lane()) arrive_expecting(full_, kWarpSize * sizeof(warp.logits));
    await_phase(full_, parity_);
    parity_ ^= 1;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float logits[4];
      load_shared(own_ + group * kGroupBytes, logits);
#pragma unroll
      for (int i = 0; i < 4; ++i) warp.logits[group][i] += logits[i];
    }
    __syncwarp();
    if (elect_lane()) arrive_in_cluster(address_in_block(free, other));
  }

 private:
  static constexpr int kGroups = QueryWarp<L>::kKeyGroups;
  static constexpr int kGroupBytes = L::kExchangeBytes / kGroups;

  uint32_t own_;  // This thread's first logits in the buffer.
  uint32_t full_;
  uint32_t parity_ = 0;
};

}  // namespace stretto::cuda
