// The stages in shared memory through which some warps of a matmul feed the others.
#pragma once

#include "backend/cuda/matmul/kernel.h"
#include "backend/cuda/matmul/weight_formats.cuh"
#include "backend/cuda/runtime/barriers.cuh"

#if __CUDA_ARCH__ == 900
#include "backend/cuda/runtime/ptx_sm90.cuh"
#endif

namespace stretto::cuda {

inline constexpr int kTileWarps = kTileThreads / kWarpSize;

// A place in the ring of stages. Each stage has a barrier that says it is full, and one that says it is free.
class Ring {
 public:
  // `publishes` says that rows come by `copy_async` and are read by wgmma, which needs a fence between the two.
  __device__ Ring(const MatmulParams& matmul, uint32_t shared, bool publishes = false)
      : stages_(matmul.stages),
        stage_bytes_(matmul.stage_bytes),
        x_offset_(matmul.x_offset),
        first_(shared),
        barriers_(shared + stages_ * stage_bytes_),
        frees_(matmul.lanes_free || threadIdx.x % kWarpSize == 0),
        publishes_(publishes) {}

#if __CUDA_ARCH__ == 900
  // With `paired`, `release` then frees a stage in both blocks of the cluster, by one lane for each.
  __device__ void allow_pair(bool paired) {
    may_pair_ = true;
    if (!paired) return;
    frees_ = threadIdx.x % kWarpSize < 2;
    to_freed_ = address_in_block(first_, threadIdx.x % 2) - first_;
  }
#endif

  __device__ uint32_t weights() const { return first_ + index_ * stage_bytes_; }
  __device__ uint32_t x() const { return weights() + x_offset_; }
  __device__ uint32_t full() const { return barriers_ + index_ * kStageBarrierBytes; }
  __device__ uint32_t free() const { return full() + kStageBarrierBytes / 2; }
  __device__ void await_free() const { await_phase(free(), parity_ ^ 1); }

  __device__ void await_full() const {
    await_phase(full(), parity_);
#if __CUDA_ARCH__ == 900
    if (publishes_) publish_shared();
#endif
  }

  // Frees the stage whose `free` was `barrier`, once this warp has read it.
  __device__ void release(uint32_t barrier) const {
    __syncwarp();
#if __CUDA_ARCH__ == 900
    if (may_pair_) {
      if (frees_) arrive_in_cluster(barrier + to_freed_);
      return;
    }
#endif
    if (frees_) arrive(barrier);
  }

  // The addresses are worked out from the index, so that a tight loop need not carry them in registers.
  __device__ void advance() {
    const bool wraps = index_ + 1 == stages_;
    index_ = wraps ? 0 : index_ + 1;
    parity_ ^= wraps;
  }

 private:
  int stages_;
  int stage_bytes_;
  int x_offset_;
  uint32_t first_;
  uint32_t barriers_;  // They follow the last stage.
  int index_ = 0;
  uint32_t parity_ = 0;
  bool frees_;
  bool publishes_;
  bool may_pair_ = false;
  uint32_t to_freed_ = 0;  // From this block's addresses to those of the block that this lane frees.
};

}  // namespace stretto::cuda
