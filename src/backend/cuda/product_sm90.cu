// The product for sm_90a: one thread keeps a ring of stages full with bulk copies, and two warpgroups multiply.
#include "backend/cuda/product_tile.cuh"

#if __CUDA_ARCH__ == 900
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error "Hopper needs the architecture 90a, not 90"
#endif
#include "backend/cuda/ptx_sm90.cuh"
#endif

namespace stretto::cuda {
namespace {

constexpr int kWarpgroupThreads = 4 * kWarpSize;

// Wide tiles need the registers of the copying threads, which only a whole warpgroup can give up.
constexpr bool borrows_registers(int tile_rows) { return tile_rows >= 128; }
constexpr int block_threads(int tile_rows) {
  return kTileThreads + (borrows_registers(tile_rows) ? kWarpgroupThreads : kWarpSize);
}
constexpr int resident_blocks(int tile_rows) { return tile_rows <= 64 ? 2 : 1; }

#if __CUDA_ARCH__ == 900

// A place in the ring of stages. Each stage has a barrier that says it is full, and one that says it is free.
class Ring {
 public:
  __device__ Ring(const Product& product, int tile_rows, const std::byte* shared)
      : shared_(shared),
        stage_bytes_(stage_bytes(product.weights.block_bytes, tile_rows)),
        x_offset_(weight_stage_bytes(product.weights.block_bytes)),
        stages_(product.stages) {}

  __device__ const std::byte* weights() const { return shared_ + stage_ * stage_bytes_; }
  __device__ uint32_t x() const { return shared_address(weights()) + x_offset_; }
  __device__ uint32_t full() const {
    return shared_address(shared_) + stages_ * stage_bytes_ + stage_ * kSm90BarrierBytes;
  }
  __device__ uint32_t free() const { return full() + kSm90BarrierBytes / 2; }
  __device__ void await_full() const { await_phase(full(), parity_); }
  __device__ void await_free() const { await_phase(free(), parity_ ^ 1); }

  __device__ void advance() {
    if (++stage_ < stages_) return;
    stage_ = 0;
    parity_ ^= 1;
  }

 private:
  const std::byte* shared_;
  int stage_bytes_;
  int x_offset_;
  int stages_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

__device__ void prefetch(const Lookahead& next) {
  for (int item = blockIdx.x; item < next.items; item += gridDim.x) {
    const std::byte* first = next.data + static_cast<int64_t>(item * next.blocks / next.splits) * next.block_bytes;
    for (int block = 0; block < next.depth; ++block) prefetch_bulk(first + block * next.block_bytes, next.block_bytes);
  }
}

template <int kRows>
__device__ void copy_items(const Product& product, const CUtensorMap& x_map, Ring ring) {
  const PackedMatrix& weights = product.weights;
  const uint64_t policy = cache_policy(product.evict);
  const auto copy_weights = [&](const Ring& to, const std::byte* from) {
    arrive_expecting(to.full(), weights.block_bytes + box_rows(product.x, kRows) * kRowBytes);
    copy_bulk(shared_address(to.weights()), from, weights.block_bytes, to.full(), policy);
  };
  if (product.release_at == 0) release_next_kernel();
  prefetch_map(x_map);

  // Weights do not depend on earlier kernels, so memory stays busy while those finish.
  int early = 0;
  if (product.groups.groups == nullptr) {
    const Item item = find_item<kRows>(product, blockIdx.x);
    const int first = split_start(weights, item.first_split);
    const int blocks = split_start(weights, item.end_split) - first;
    early = min(blocks, product.stages);
    Ring ahead = ring;
    for (int i = 0; i < early; ++i, ahead.advance()) copy_weights(ahead, block_data(weights, item.tile, first + i));
    for (int i = early; i < min(blocks, early + product.prefetch_blocks); ++i) {
      prefetch_bulk(block_data(weights, item.tile, first + i), weights.block_bytes);
    }
  }
  await_inputs();
  if (product.release_at == 1) release_next_kernel();

  const int items = count_items(product);
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const Item item = find_item<kRows>(product, index);
    const int end = split_start(weights, item.end_split);
    int block = split_start(weights, item.first_split);
#pragma unroll 1
    for (const std::byte* from = block_data(weights, item.tile, block); block < end; from += weights.block_bytes) {
      if (early > 0) {
        --early;
      } else {
        ring.await_free();
        copy_weights(ring, from);
      }
      copy_box(ring.x(), x_map, item.first_row, block++ * kBlockColumns, ring.full());
      ring.advance();
    }
  }
  release_next_kernel();
  prefetch(product.next);
}

__device__ __forceinline__ void free_stage(uint32_t barrier) {
  if (threadIdx.x % kWarpSize == 0) arrive(barrier);
}

// wgmma reads BF16 weights where they lie.
template <int kRows>
__device__ __forceinline__ void multiply_in_place(Ring& ring, int blocks, int warpgroup, Sums<kRows>& sums) {
#pragma unroll 1
  for (; blocks > 0; --blocks, ring.advance()) {
    const uint32_t weights = shared_address(ring.weights()) + warpgroup * (kTileRows / 2) * kRowBytes;
    ring.await_full();
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      wgmma(sums, describe_operand(weights, step), describe_operand(ring.x(), step));
    }
    commit_wgmma();
    await_wgmma();
    free_stage(ring.free());
  }
}

// Decodes each block into one of two sets of registers while the tensor cores read the other.
template <Packing kPacking, int kRows>
__device__ __forceinline__ void multiply_decoded(const PackedMatrix& weights, Ring& ring, int blocks, Sums<kRows>& sums) {
  const auto decode = [&](Operands& operands) {
    ring.await_full();
    load_operands<kPacking>(weights, ring.weights(), operands);
    for (uint32_t(&step)[4] : operands) asm volatile("" : "+r"(step[0]), "+r"(step[1]), "+r"(step[2]), "+r"(step[3]));
  };
  const auto multiply = [&](const Operands& operands, Operands& next) {
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) wgmma(sums, operands[step], describe_operand(ring.x(), step));
    commit_wgmma();
    const uint32_t used = ring.free();
    ring.advance();
    if (--blocks > 0) decode(next);
    await_wgmma();
    free_stage(used);
    return blocks > 0;
  };
  Operands even;
  Operands odd;
  decode(even);
#pragma unroll 1
  while (multiply(even, odd) && multiply(odd, even)) {
  }
}

template <Packing kPacking, int kRows>
__device__ __forceinline__ void multiply_items(const Product& product, int warpgroup, Ring ring) {
  await_inputs();
  const int items = count_items(product);
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    run_item<kRows>(product, find_item<kRows>(product, index), [&](int blocks, Sums<kRows>& sums) {
      pin(sums);
      if constexpr (kPacking == Packing::kBf16) {
        multiply_in_place<kRows>(ring, blocks, warpgroup, sums);
      } else {
        multiply_decoded<kPacking, kRows>(product.weights, ring, blocks, sums);
      }
      pin(sums);
    });
  }
}

#endif

template <Packing kPacking, int kRows>
__global__ void __launch_bounds__(block_threads(kRows), resident_blocks(kRows))
    product_kernel(const __grid_constant__ Product product, const __grid_constant__ CUtensorMap x_map) {
#if __CUDA_ARCH__ == 900
  extern __shared__ __align__(1024) std::byte shared[];
  const Ring ring(product, kRows, shared);
  if (threadIdx.x < product.stages) {
    init_barrier(ring.full() + threadIdx.x * kSm90BarrierBytes, 1);
    init_barrier(ring.free() + threadIdx.x * kSm90BarrierBytes, kTileThreads / kWarpSize);
    publish_barriers();
  }
  __syncthreads();
  // The shuffle tells the compiler that a warp agrees on this.
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupThreads, 0);
  if (warpgroup == kTileThreads / kWarpgroupThreads) {
    if constexpr (borrows_registers(kRows)) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == kTileThreads) copy_items<kRows>(product, x_map, ring);
  } else {
    if constexpr (borrows_registers(kRows)) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply_items<kPacking, kRows>(product, warpgroup, ring);
  }
#endif
}

}  // namespace

ProductKernel<Product, CUtensorMap> sm90_product_kernel(Packing packing, int tile_rows) {
  return with_packing(packing, [&]<Packing kPacking>() -> ProductKernel<Product, CUtensorMap> {
    const int threads = block_threads(tile_rows);
    switch (tile_rows) {
      case 16: return {product_kernel<kPacking, 16>, threads};
      case 32: return {product_kernel<kPacking, 32>, threads};
      case 64: return {product_kernel<kPacking, 64>, threads};
      case 128: return {product_kernel<kPacking, 128>, threads};
      default: return {product_kernel<kPacking, 256>, threads};
    }
  });
}

}  // namespace stretto::cuda
