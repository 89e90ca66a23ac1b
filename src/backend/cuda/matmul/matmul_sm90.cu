// The matmul for sm_90a: two warpgroups multiply, while two more threads fill a ring of stages with bulk copies.
#include "backend/cuda/matmul/tile.cuh"

#if __CUDA_ARCH__ == 900
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error "Hopper needs the architecture 90a, not 90"
#endif
#include "backend/cuda/runtime/ptx_sm90.cuh"
#endif

namespace stretto::cuda {
namespace {

// Wide tiles need the registers of the copying threads, which only a whole warpgroup can give up.
constexpr bool borrows_registers(int tile_rows) { return tile_rows >= 128; }
constexpr int block_threads(int tile_rows) {
  return kTileThreads + (borrows_registers(tile_rows) ? kWarpgroupThreads : 2 * kWarpSize);
}
constexpr int resident_blocks(int tile_rows) { return tile_rows <= kMaxPairedRows ? 2 : 1; }

// A lone narrow block claims more threads than it has. That holds it to 128 registers, so that it fits beside a norm.
constexpr int claimed_threads(int tile_rows) { return is_lone_narrow(tile_rows) ? 512 : block_threads(tile_rows); }

#if __CUDA_ARCH__ == 900

constexpr int kTileWarps = kTileThreads / kWarpSize;

// A place in the ring of stages. Each stage has a barrier that says it is full, and one that says it is free.
class Ring {
 public:
  __device__ Ring(const MatmulParams& matmul, int tile_rows, uint32_t shared)
      : stage_bytes_(stage_bytes(matmul.weights.block_bytes, tile_rows)),
        x_offset_(weight_stage_bytes(matmul.weights.block_bytes)),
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

// Calls copy(item, block) for each block of this block of threads, once `ring` is at a free stage.
template <int kRows, class Copy>
__device__ __forceinline__ void fill_stages(const MatmulParams& matmul, Ring& ring, int bytes, Copy copy) {
  const int items = count_items(matmul);
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const Item item = find_item<kRows>(matmul, index);
    const int end = split_start(matmul.weights, item.end_split);
#pragma unroll 1
    for (int block = split_start(matmul.weights, item.first_split); block < end; ++block, ring.advance()) {
      ring.await_free();
      arrive_expecting(ring.full(), bytes);
      copy(item, block);
    }
  }
}

// Weights do not depend on earlier kernels, unless those choose them, so the ring fills while they finish.
template <int kRows>
__device__ void copy_weights(const MatmulParams& matmul, Ring ring) {
  const PackedMatrix& weights = matmul.weights;
  const uint64_t policy = cache_policy(matmul.reads_once);
  if (matmul.groups.groups != nullptr && !matmul.groups.settled) await_inputs();
  fill_stages<kRows>(matmul, ring, weights.block_bytes, [&](const Item& item, int block) {
    copy_bulk(ring.weights(), block_data(weights, item.tile, block), weights.block_bytes, ring.full(), policy);
  });
}

template <int kRows>
__device__ void copy_rows(const MatmulParams& matmul, const CUtensorMap& x_map, Ring ring) {
  prefetch_map(x_map);
  await_inputs();
  release_next_kernel();  // No sooner, or waiting kernels would pile up and take the room of running ones.
  fill_stages<kRows>(matmul, ring, matmul.box_rows * kRowBytes, [&](const Item& item, int block) {
    copy_box(ring.x(), x_map, item.first_row, block * kBlockColumns, ring.full());
  });
}

// wgmma reads BF16 weights where they lie.
template <int kRows>
__device__ __forceinline__ void multiply_in_place(Ring& ring, int blocks, int warpgroup, Sums<kRows>& sums) {
#pragma unroll 1
  for (; blocks > 0; --blocks, ring.advance()) {
    const uint32_t weights = ring.weights() + warpgroup * (kTileRows / 2) * kRowBytes;
    ring.await_full();
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      wgmma(sums, describe_operand(weights, step), describe_operand(ring.x(), step));
    }
    commit_wgmma();
    await_wgmma();
    ring.release(ring.free());
  }
}

// wgmma takes as long for 8 rows as for 32, which is longer than quantized weights take to arrive. mma.sync gives the
// same bits sooner.
template <Packing kPacking, bool kF16Scales>
__device__ __forceinline__ void multiply_decoded(const PackedMatrix& weights, Ring& ring, int blocks, Sums<8>& sums) {
  struct Block {
    Codes<kPacking> codes;
    uint32_t x[2][4];
  };
  const auto read = [&] {
    ring.await_full();
    Block block{Codes<kPacking>(weights, ring.weights())};
    const int lane = threadIdx.x % kWarpSize;
    for (int half = 0; half < 2; ++half)
      load_matrices(block.x[half], ring.x() + swizzled(lane % 8, 4 * half + lane / 8));
    ring.release(ring.free());
    ring.advance();
    return block;
  };
  const auto multiply = [&](const Block& block) {
    Operands operands;
    block.codes.template decode<kF16Scales>(operands);
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      mma(sums[0], operands[step], block.x[step / 2][step % 2 * 2], block.x[step / 2][step % 2 * 2 + 1]);
    }
  };
  Block current = read();
#pragma unroll 2
  while (--blocks > 0) {
    const Block next = read();
    multiply(current);
    current = next;
  }
  multiply(current);
}

// Decodes each block into one of two sets of registers while the tensor cores read the other.
template <Packing kPacking, bool kF16Scales, int kRuns>
requires(kRuns > 1) __device__ __forceinline__
    void multiply_decoded(const PackedMatrix& weights, Ring& ring, int blocks, float (&sums)[kRuns][4]) {
  const auto decode = [](const Codes<kPacking>& codes, Operands& operands) {
    codes.template decode<kF16Scales>(operands);
    for (uint32_t(&step)[4] : operands) asm volatile("" : "+r"(step[0]), "+r"(step[1]), "+r"(step[2]), "+r"(step[3]));
  };
  Ring ahead = ring;
  const auto await_next = [&] {
    if (blocks <= 1) return;
    ahead.advance();
    ahead.await_full();
  };
  // The last block is decoded a second time, for nothing: that is faster than a branch.
  const auto multiply = [&](const Operands& operands, Operands& next) {
    const Codes<kPacking> codes(weights, ahead.weights());
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) wgmma(sums, operands[step], describe_operand(ring.x(), step));
    commit_wgmma();
    decode(codes, next);
    const uint32_t used = ring.free();
    ring = ahead;
    --blocks;
    await_next();
    await_wgmma();
    ring.release(used);
    return blocks > 0;
  };
  Operands even;
  Operands odd;
  ring.await_full();
  decode(Codes<kPacking>(weights, ring.weights()), even);
  await_next();
#pragma unroll 1
  while (multiply(even, odd) && multiply(odd, even)) {
  }
  ring.advance();
}

template <Packing kPacking, int kRows>
__device__ __forceinline__ void multiply_items(const MatmulParams& matmul, int warpgroup, Ring ring) {
  await_inputs();
  const int items = count_items(matmul);
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    run_item<kRows>(matmul, find_item<kRows>(matmul, index), [&](int blocks, Sums<kRows>& sums) {
      pin(sums);
      if constexpr (kPacking == Packing::kBf16) {
        multiply_in_place<kRows>(ring, blocks, warpgroup, sums);
      } else if (is_affine(kPacking) && matmul.weights.f16_scales) {
        multiply_decoded<kPacking, true>(matmul.weights, ring, blocks, sums);
      } else {
        multiply_decoded<kPacking, false>(matmul.weights, ring, blocks, sums);
      }
      pin(sums);
    });
  }
}

#endif

template <Packing kPacking, int kRows>
__global__ void __launch_bounds__(claimed_threads(kRows), resident_blocks(kRows))
    matmul_kernel(const __grid_constant__ MatmulParams matmul, const __grid_constant__ CUtensorMap x_map) {
#if __CUDA_ARCH__ == 900
  extern __shared__ __align__(1024) std::byte shared[];
  const Ring ring(matmul, kRows, shared_address(shared));
  if (threadIdx.x < matmul.stages) {
    init_barrier(ring.full() + threadIdx.x * kSm90BarrierBytes, 2);
    init_barrier(ring.free() + threadIdx.x * kSm90BarrierBytes, matmul.lanes_free ? kTileThreads : kTileWarps);
    publish_shared();
  }
  __syncthreads();
  // The shuffle tells the compiler that branches on this do not diverge.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  if (warp >= kTileWarps) {
    if constexpr (borrows_registers(kRows)) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (!elect_lane()) return;
    if (warp == kTileWarps) copy_weights<kRows>(matmul, ring);
    if (warp == kTileWarps + 1) copy_rows<kRows>(matmul, x_map, ring);
  } else {
    if constexpr (borrows_registers(kRows)) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply_items<kPacking, kRows>(matmul, warp / 4, ring);
  }
#endif
}

}  // namespace

MatmulKernel<MatmulParams, CUtensorMap> sm90_matmul_kernel(Packing packing, int tile_rows) {
  return with_packing(packing, [&]<Packing kPacking>() -> MatmulKernel<MatmulParams, CUtensorMap> {
    const int threads = block_threads(tile_rows);
    switch (tile_rows) {
      case 8: return {matmul_kernel<kPacking, 8>, threads};
      case 16: return {matmul_kernel<kPacking, 16>, threads};
      case 32: return {matmul_kernel<kPacking, 32>, threads};
      case 64: return {matmul_kernel<kPacking, 64>, threads};
      case 72: return {matmul_kernel<kPacking, 72>, threads};
      case 128: return {matmul_kernel<kPacking, 128>, threads};
      case 192: return {matmul_kernel<kPacking, 192>, threads};
      default: return {matmul_kernel<kPacking, 256>, threads};
    }
  });
}

}  // namespace stretto::cuda
