// The matmul for sm_90a: two warpgroups multiply, while two more threads fill a ring of stages with bulk copies.
//
// An `Arithmetic` says which kernels it makes (kKernels) for which packing (kWeights), and how many blocks of weights a
// stage holds (kStageBlocks). Its `multiply` adds the products of one split's stages to the sums, and its `finish` gets
// the sum of all splits before that is stored.
#pragma once

#include "backend/cuda/matmul/ring.cuh"
#include "backend/cuda/matmul/splits.cuh"

#if __CUDA_ARCH__ == 900
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error "Hopper needs the architecture 90a, not 90"
#endif
#include "backend/cuda/runtime/ptx_sm90.cuh"
#endif

namespace stretto::cuda {

// Wide tiles need the registers of the copying threads, which only a whole warpgroup can give up.
constexpr int block_threads(int tile_rows) {
  return kTileThreads + (is_wide(tile_rows) ? kWarpgroupThreads : 2 * kWarpSize);
}
constexpr int resident_blocks(int tile_rows) { return tile_rows <= kMaxPairedRows ? 2 : 1; }

// The launch bounds of a narrow tile that has its SM to itself name more threads than it runs. The compiler then keeps
// to 128 registers a thread, which leaves enough for a norm to run on the same SM.
constexpr int claimed_threads(int tile_rows) { return is_lone_narrow(tile_rows) ? 512 : block_threads(tile_rows); }

#if __CUDA_ARCH__ == 900

template <int kRows>
__device__ __forceinline__ bool is_paired(const MatmulParams& matmul) {
  return is_wide(kRows) && matmul.cluster_shift > 0;
}

// The whole block calls this. A stage is full once `copiers` threads have brought their parts.
__device__ __forceinline__ Ring start_ring(const MatmulParams& matmul, uint32_t shared, int copiers) {
  const Ring ring(matmul, shared);
  if (threadIdx.x < matmul.stages) {
    init_barrier(ring.full() + threadIdx.x * kStageBarrierBytes, copiers);
    init_barrier(ring.free() + threadIdx.x * kStageBarrierBytes,
                 matmul.lanes_free ? kTileThreads : kTileWarps << matmul.cluster_shift);
    if (matmul.inbox_offset > 0 && threadIdx.x == 0) Inbox(matmul).initialize();
    publish_shared();
  }
  __syncthreads();
  if (matmul.inbox_offset > 0) sync_cluster();
  return ring;
}

// Calls copy(item, first block of weights, blocks) for each stage of this thread block's items, once `ring` is at a
// free stage.
template <int kRows, int kStageBlocks, class Copy>
__device__ __forceinline__ void fill_stages(const MatmulParams& matmul, Ring& ring, Copy copy) {
  for (int turn = 0;; ++turn) {
    const Item item = find_item<kRows, is_wide(kRows)>(matmul, turn);
    if (item.rows == 0) return;
    const int end = item.end_block;
#pragma unroll 1
    for (int block = item.first_block; block < end; block += kStageBlocks, ring.advance()) {
      ring.await_free();
      copy(item, block, kStageBlocks == 1 ? 1 : min(kStageBlocks, end - block));
    }
  }
}

// Weights do not depend on earlier kernels, so the ring fills while they finish. Returns the last stage.
template <int kRows, int kStageBlocks>
__device__ Ring copy_weights(const MatmulParams& matmul, Ring ring) {
  const PackedMatrix& weights = matmul.weights;
  const uint64_t policy = cache_policy(matmul.reads_once);
  Ring last = ring;
  fill_stages<kRows, kStageBlocks>(matmul, ring, [&](const Item& item, int block, int blocks) {
    const int bytes = blocks * weights.block_bytes;
    arrive_expecting(ring.full(), bytes);
    copy_bulk(ring.weights(), block_data(weights, item.tile, block), bytes, ring.full(), policy);
    last = ring;
  });
  return last;
}

template <int kRows, int kStageBlocks>
__device__ void copy_rows(const MatmulParams& matmul, const RowMaps& maps, Ring ring) {
  if (matmul.x.count >= kRows) prefetch_map(maps.whole);
  if (matmul.x.count % kRows != 0) prefetch_map(maps.last);
  await_inputs();
  release_next_kernel();  // No sooner, or waiting kernels would pile up and take the room of running ones.
  fill_stages<kRows, kStageBlocks>(matmul, ring, [&](const Item& item, int block, int /*blocks*/) {
    arrive_expecting(ring.full(), item.rows * kRowBytes);
    const CUtensorMap& map = item.rows == kRows ? maps.whole : maps.last;
    const int column = block * (kBlockColumns / kStageBlocks);
    if (!is_paired<kRows>(matmul)) {
      copy_box(ring.x(), map, item.first_row, column, ring.full());
    } else if (block / kStageBlocks % 2 == blockIdx.x % 2) {
      multicast_box(ring.x(), map, item.first_row, column, ring.full());
    }
  });
}

template <class Arithmetic, int kRows>
__device__ __forceinline__ void multiply_items(const MatmulParams& matmul, int warpgroup, Ring ring) {
  await_inputs();
  for (int turn = 0;; ++turn) {
    const Item item = find_item<kRows, is_wide(kRows)>(matmul, turn);
    if (item.rows == 0) return;
    const auto multiply = [&](int blocks, Sums<kRows>& sums) {
      Arithmetic::template multiply<kRows>(matmul, item, ring, blocks, warpgroup, sums);
    };
    run_item<Arithmetic::kKernels, Arithmetic::kWeights, kRows>(
        matmul, item, multiply, [&]<int kRuns>(const Item& part, float(&sums)[kRuns][4]) {
          Arithmetic::template finish<8 * kRuns>(matmul, part, sums);
        });
  }
}

#endif

template <class Arithmetic, int kRows>
__global__ void __launch_bounds__(claimed_threads(kRows), resident_blocks(kRows))
    matmul_kernel(const __grid_constant__ MatmulParams matmul, const __grid_constant__ RowMaps maps) {
#if __CUDA_ARCH__ == 900
  extern __shared__ __align__(1024) std::byte shared[];
  // A wide tile's three warpgroups start with 168 registers a thread. FP8 arithmetic needs all that copying can spare.
  constexpr int kCopyRegisters = Arithmetic::kKernels == Kernels::kSm90Fp8 ? 24 : 40;
  constexpr int kMultiplyRegisters = (3 * 168 - kCopyRegisters) / 2;
  Ring ring = start_ring(matmul, shared_address(shared), 2);
  if constexpr (is_wide(kRows)) ring.allow_pair(is_paired<kRows>(matmul));
  if (is_paired<kRows>(matmul)) sync_cluster();
  // The shuffle tells the compiler that branches on this do not diverge.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  if (warp >= kTileWarps) {
    if constexpr (is_wide(kRows)) shrink_registers<kCopyRegisters>();
    if (!elect_lane()) return;
    if (warp == kTileWarps) copy_weights<kRows, Arithmetic::kStageBlocks>(matmul, ring);
    if (warp == kTileWarps + 1) copy_rows<kRows, Arithmetic::kStageBlocks>(matmul, maps, ring);
  } else {
    if constexpr (is_wide(kRows)) grow_registers<kMultiplyRegisters>();
    multiply_items<Arithmetic, kRows>(matmul, warp / 4, ring);
    if (is_paired<kRows>(matmul)) sync_cluster();  // The other block may yet arrive at this one's barriers.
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
