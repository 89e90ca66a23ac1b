// The matmul for sm_90a: two warpgroups multiply, while two more threads fill a ring of stages with bulk copies.
//
// An `Arithmetic` says how many blocks of weights a stage holds (kStageBlocks), and its `multiply` adds the products
// of one split's stages to the sums.
#pragma once

#include "backend/cuda/matmul/tile.cuh"

#if __CUDA_ARCH__ == 900
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error "Hopper needs the architecture 90a, not 90"
#endif
#include "backend/cuda/runtime/ptx_sm90.cuh"
#endif

namespace stretto::cuda {

// Wide tiles need the registers of the copying threads, which only a whole warpgroup can give up.
constexpr bool borrows_registers(int tile_rows) { return tile_rows > kMaxNarrowRows; }
constexpr int block_threads(int tile_rows) {
  return kTileThreads + (borrows_registers(tile_rows) ? kWarpgroupThreads : 2 * kWarpSize);
}
constexpr int resident_blocks(int tile_rows) { return tile_rows <= kMaxPairedRows ? 2 : 1; }

// The launch bounds of a narrow tile that has its SM to itself name more threads than it runs. The compiler then keeps
// to 128 registers a thread, which leaves enough for a norm to run on the same SM.
constexpr int claimed_threads(int tile_rows) { return is_lone_narrow(tile_rows) ? 512 : block_threads(tile_rows); }

#if __CUDA_ARCH__ == 900

inline constexpr int kTileWarps = kTileThreads / kWarpSize;

// A place in the ring of stages. Each stage has a barrier that says it is full, and one that says it is free.
class Ring {
 public:
  __device__ Ring(const MatmulParams& matmul, uint32_t shared)
      : stage_bytes_(matmul.stage_bytes),
        x_offset_(matmul.x_offset),
        first_(shared),
        end_(shared + matmul.stages * stage_bytes_),
        stage_(first_),
        barriers_(end_),
        frees_(matmul.lanes_free || threadIdx.x % kWarpSize == 0) {}

  __device__ uint32_t weights() const { return stage_; }
  __device__ uint32_t x() const { return stage_ + x_offset_; }
  __device__ uint32_t full() const { return barriers_; }
  __device__ uint32_t free() const { return barriers_ + kSm90BarrierBytes / 2; }
  __device__ void await_full() const { await_phase(full(), parity_); }
  __device__ void await_free() const { await_phase(free(), parity_ ^ 1); }

  // Frees the stage whose `free` was `barrier`, once this warp has read it.
  __device__ void release(uint32_t barrier) const {
    __syncwarp();
    if (frees_) arrive(barrier);
  }

  __device__ void advance() {
    stage_ += stage_bytes_;
    barriers_ += kSm90BarrierBytes;
    if (stage_ != end_) return;
    stage_ = first_;
    barriers_ = end_;
    parity_ ^= 1;
  }

 private:
  int stage_bytes_;
  int x_offset_;
  uint32_t first_;
  uint32_t end_;  // Of the stages; the barriers follow.
  uint32_t stage_;
  uint32_t barriers_;
  uint32_t parity_ = 0;
  bool frees_;
};

// Calls copy(item, first block of weights) for each stage of this thread block's items, once `ring` is at a free stage.
template <int kRows, int kStageBlocks, class Copy>
__device__ __forceinline__ void fill_stages(const MatmulParams& matmul, Ring& ring, Copy copy) {
  const int items = count_items(matmul);
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const Item item = find_item<kRows>(matmul, index);
    const int end = matmul.split_starts[item.end_split];
#pragma unroll 1
    for (int block = matmul.split_starts[item.first_split]; block < end; block += kStageBlocks, ring.advance()) {
      ring.await_free();
      copy(item, block);
    }
  }
}

// Weights do not depend on earlier kernels, unless those choose them, so the ring fills while they finish.
template <int kRows, int kStageBlocks>
__device__ void copy_weights(const MatmulParams& matmul, Ring ring) {
  const PackedMatrix& weights = matmul.weights;
  const uint64_t policy = cache_policy(matmul.reads_once);
  if (matmul.groups.groups != nullptr && !matmul.groups.settled) await_inputs();
  fill_stages<kRows, kStageBlocks>(matmul, ring, [&](const Item& item, int block) {
    const int bytes = (kStageBlocks == 1 ? 1 : min(kStageBlocks, weights.blocks - block)) * weights.block_bytes;
    arrive_expecting(ring.full(), bytes);
    copy_bulk(ring.weights(), block_data(weights, item.tile, block), bytes, ring.full(), policy);
  });
}

template <int kRows, int kStageBlocks>
__device__ void copy_rows(const MatmulParams& matmul, const CUtensorMap& x_map, Ring ring) {
  prefetch_map(x_map);
  await_inputs();
  release_next_kernel();  // No sooner, or waiting kernels would pile up and take the room of running ones.
  fill_stages<kRows, kStageBlocks>(matmul, ring, [&](const Item& item, int block) {
    arrive_expecting(ring.full(), matmul.box_rows * kRowBytes);
    copy_box(ring.x(), x_map, item.first_row, block * (kBlockColumns / kStageBlocks), ring.full());
  });
}

template <class Arithmetic, int kRows>
__device__ __forceinline__ void multiply_items(const MatmulParams& matmul, int warpgroup, Ring ring) {
  await_inputs();
  const int items = count_items(matmul);
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const Item item = find_item<kRows>(matmul, index);
    run_item<kRows>(matmul, item, [&](int blocks, Sums<kRows>& sums) {
      Arithmetic::template multiply<kRows>(matmul, item, ring, blocks, warpgroup, sums);
    });
  }
}

#endif

template <class Arithmetic, int kRows>
__global__ void __launch_bounds__(claimed_threads(kRows), resident_blocks(kRows))
    matmul_kernel(const __grid_constant__ MatmulParams matmul, const __grid_constant__ CUtensorMap x_map) {
#if __CUDA_ARCH__ == 900
  extern __shared__ __align__(1024) std::byte shared[];
  const Ring ring(matmul, shared_address(shared));
  if (threadIdx.x < matmul.stages) {
    init_barrier(ring.full() + threadIdx.x * kSm90BarrierBytes, 2);
    init_barrier(ring.free() + threadIdx.x * kSm90BarrierBytes, matmul.lanes_free ? kTileThreads : kTileWarps);
    publish_shared();
  }
  __syncthreads();
  // The shuffle tells the compiler that branches on this do not diverge.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  if (warp >= kTileWarps) {
    if constexpr (borrows_registers(kRows)) shrink_registers<40>();
    if (!elect_lane()) return;
    if (warp == kTileWarps) copy_weights<kRows, Arithmetic::kStageBlocks>(matmul, ring);
    if (warp == kTileWarps + 1) copy_rows<kRows, Arithmetic::kStageBlocks>(matmul, x_map, ring);
  } else {
    if constexpr (borrows_registers(kRows)) grow_registers<232>();
    multiply_items<Arithmetic, kRows>(matmul, warp / 4, ring);
  }
#endif
}

template <class Arithmetic, const auto& kChoices>
Sm90Kernel find_kernel(int tile_rows) {
  return with_tile_rows<kChoices>(tile_rows, [&]<int kRows>() {
    return Sm90Kernel{matmul_kernel<Arithmetic, kRows>, block_threads(kRows)};
  });
}

}  // namespace stretto::cuda
