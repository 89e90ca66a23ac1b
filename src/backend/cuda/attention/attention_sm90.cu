// Attention with wgmma. A block's last warpgroup copies keys and values into a ring, and the others multiply, with 64
// queries each in shared memory. A narrow block has one of those and a wide block two, so that one's softmax overlaps
// the other's matmuls. If the head has two slices, the two take the same queries and a slice each instead.
#include "backend/cuda/attention/tile.cuh"

#if __CUDA_ARCH__ == 900
#include "backend/cuda/attention/fused_sm90.cuh"
#include "backend/cuda/attention/kv_ring_sm90.cuh"
#endif

namespace stretto::cuda {
namespace {

constexpr int kWarpgroupQueries = 64;
constexpr int kLogitBytes = kWarpgroupQueries * 64 * sizeof(float);

#if __CUDA_ARCH__ == 900

// Hardware barriers, by the first of a number for each warpgroup.
constexpr int kOwnBarrier = 1;
constexpr int kTurnBarrier = 3;
constexpr int kExchangeBarrier = 5;

// Starts logits = queries . keys^T over L::kLogitSize dimensions.
template <class L>
__device__ __forceinline__ void start_logits(QueryWarp<L>& warp, uint32_t queries, uint32_t keys) {
  pin(warp.logits);
  begin_wgmma();
  const auto describe = [](uint32_t address) { return describe_operand(address, 0, group_bytes(L::kSize)); };
  wgmma<false>(warp.logits, describe(queries), describe(keys));
#pragma unroll
  for (int i = 1; i < L::kLogitSize / 16; ++i) {
    const int offset = (i / 4 * kPanelBytes + i % 4 * 32) >> 4;
    wgmma(warp.logits, describe(queries) + offset, describe(keys) + offset);
  }
  commit_wgmma();
}

// Starts chunk_sums += weights . values over the warp's slice, 16 keys and up to two panels to an instruction.
template <class L>
__device__ __forceinline__ void start_sums(QueryWarp<L>& warp, uint32_t values) {
  const auto describe = [&](int panel, int step) {
    return describe_transposed(values + panel * kPanelBytes, step, group_bytes(L::kValueSize), kPanelBytes);
  };
  auto& sums = warp.chunk_sums;
  pin(sums);
  begin_wgmma();
#pragma unroll
  for (int i = 0; i < L::kStepKeys / 16; ++i) {
    const uint32_t(&weights)[4] = warp.weights[i];
    // clang-format off
    if constexpr (L::kSliceSize == kPanelSize) {
      asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" STRETTO_NAMES_64 "}, "
                   "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                   : STRETTO_SUMS_64(0)
                   : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]),
                     "l"(describe(0, i)));
    } else {
#pragma unroll
      for (int panel = 0; panel < L::kSliceSize / kPanelSize; panel += 2) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" STRETTO_NAMES_128 "}, "
                     "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                     : STRETTO_SUMS_128(panel * kPanelSize / 8)
                     : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]),
                       "l"(describe(panel, i)));
      }
    }
    // clang-format on
  }
  commit_wgmma();
}

// Copies L::kLogitSize dimensions of a warpgroup's queries, with zeros after the first `count`.
template <class L>
__device__ __forceinline__ void copy_queries(uint32_t to, const uint16_t* from, int count) {
  constexpr int kRowPieces = L::kLogitSize / 8;
  const unsigned piece = threadIdx.x % kRowPieces;
#pragma unroll
  for (int done = 0; done < kWarpgroupQueries; done += kWarpgroupThreads / kRowPieces) {
    const int row = done + threadIdx.x % kWarpgroupThreads / kRowPieces;
    copy_async(to + swizzled_offset(L::kSize, row, piece), from + row * L::kSize + piece * 8,
               row < count ? kPieceBytes : 0);
  }
  commit_copies();
  await_copies<0>();
}

// Gives both warpgroups the sum of their slices' logits. A thread writes to the half of the buffer that it last read,
// which nobody else still needs, so one barrier a step is enough.
template <class L>
__device__ __forceinline__ void add_other_slice(QueryWarp<L>& warp, uint32_t exchange, unsigned half) {
  const uint32_t first = exchange + threadIdx.x % kWarpgroupThreads * 16;
#pragma unroll
  for (int group = 0; group < QueryWarp<L>::kKeyGroups; ++group) {
    store_shared(first + half * kLogitBytes + group * kWarpgroupThreads * 16, warp.logits[group]);
  }
  sync_threads<2 * kWarpgroupThreads>(kExchangeBarrier);
#pragma unroll
  for (int group = 0; group < QueryWarp<L>::kKeyGroups; ++group) {
    float other[4];
    load_shared(first + (half ^ 1) * kLogitBytes + group * kWarpgroupThreads * 16, other);
#pragma unroll
    for (int i = 0; i < 4; ++i) warp.logits[group][i] += other[i];
  }
}

// Two warpgroups with queries of their own take the tensor cores in turn, for one step's sums and the next one's
// logits. Left alone they would share them, and then leave them idle during both softmaxes.
class TensorCoreTurns {
 public:
  __device__ TensorCoreTurns(bool shared, int warpgroup) : shared_(shared), warpgroup_(warpgroup) {
    if (warpgroup == 1) pass();
  }
  __device__ ~TensorCoreTurns() {
    if (warpgroup_ == 0) take();
  }

  __device__ void take() {
    if (shared_ && !held_) sync_threads<2 * kWarpgroupThreads>(kTurnBarrier + warpgroup_);
    held_ = true;
  }
  __device__ void pass() {
    if (shared_) signal_threads<2 * kWarpgroupThreads>(kTurnBarrier + (warpgroup_ ^ 1));
    held_ = false;
  }

 private:
  bool shared_;
  int warpgroup_;
  bool held_ = false;
};

// Takes a warpgroup through its item. The keys in [lo, bulk_end) came by bulk copies.
template <class L>
__device__ __forceinline__ void multiply_steps(QueryWarp<L>& warp, KvRing<L> ring, uint32_t queries, uint32_t exchange,
                                               int lo, int bulk_end, int warpgroup, bool takes_turns) {
  // With registers and stages to spare, a step's sums are not awaited until the next logits have been started.
  constexpr bool kOverlaps = L::kWarpgroups > 1 && !L::kSharesQueries;
  const int slice_offset = L::kSharesQueries ? warpgroup * group_bytes(L::kSliceSize) : 0;
  TensorCoreTurns turns(takes_turns, warpgroup);
  unsigned exchange_half = warpgroup;
  uint32_t unreleased = 0;  // The barrier of the last step's values.
  const auto settle = [&] {
    await_wgmma();
    pin(warp.chunk_sums);
  };
  const auto step = [&](int first_key) {
    const bool by_lanes = L::kFp8 || first_key < lo || first_key + L::kStepKeys > bulk_end;
    const uint32_t keys = ring.await_full(kKeys, by_lanes) + slice_offset;
    turns.take();
    start_logits(warp, queries, keys);
    turns.pass();
    settle();
    pin(warp.logits);
    if (kOverlaps && unreleased != 0) ring.release(unreleased);
    ring.release(ring.free(kKeys));
    if constexpr (L::kSharesQueries) add_other_slice(warp, exchange, exchange_half ^= 1);
    warp.weigh(first_key);
    pin(warp.weights);
    const uint32_t values = ring.await_full(kValues, by_lanes) + slice_offset;
    turns.take();
    start_sums(warp, values);
    unreleased = ring.free(kValues);
    if constexpr (!kOverlaps) {
      settle();
      ring.release(unreleased);
    }
    ring.advance();
  };
  warp.run(step, [&] {
    turns.pass();
    settle();
  });
}

#endif

// Blocks are numbered [item][KV head][slice, if narrow][block of a cluster].
template <class L>
__global__ void __launch_bounds__(L::kThreads, L::kWarpgroups > 1 ? 1 : 2)
    attend_kernel(const __grid_constant__ AttentionWork work) {
#if __CUDA_ARCH__ == 900
  constexpr int kBlockSlices = L::kSize / L::kValueSize;
  extern __shared__ __align__(1024) std::byte shared[];
  __shared__ RingBarriers<L> barriers;
  release_next_kernel();
  const bool clustered = !L::kFp8 && !L::kFused && work.cluster_blocks > 1;
  const unsigned index = clustered ? blockIdx.x / 2 : blockIdx.x;
  const int first_of_block = clustered ? blockIdx.x % 2 * L::kTileQueries : 0;
  const int block_slice = index % kBlockSlices;
  const int kv_head = index / kBlockSlices % work.kv_heads;
  const int item_index = index / kBlockSlices / work.kv_heads;
  const AttentionItem item = work.items[item_index];
  if (item.queries <= first_of_block) return;
  const uint32_t exchange = shared_address(shared) + L::kQueryBytes;
  const KvRing<L> ring(exchange + L::kExchangeBytes, barriers, item.queries > L::kTileQueries);
  ring.initialize(ceil_div(item.queries, kWarpgroupQueries) * (L::kSharesQueries ? 2 : 1) * kStrips);
  const int bulk_end = L::kFused ? new_key_slot(work, item) : item.in_place_end();

  // The shuffle tells the compiler that branches on this do not diverge.
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupThreads, 0);
  if (warpgroup == L::kWarpgroups) {
    shrink_registers<L::kCopyRegisters>();
    const KvCursor<L> cursor(work, item, item_index, kv_head);
    cursor.template prefetch<kWarpgroupThreads>();
    await_inputs();
    StripCopier<L>(cursor, ring, item, bulk_end, block_slice * L::kValueSize).run();
  } else {
    grow_registers<L::kMultiplyRegisters>();
    const int slice = L::kSharesQueries ? warpgroup : block_slice;
    const int first_in_block = L::kSharesQueries ? 0 : warpgroup * kWarpgroupQueries;
    const int first = first_of_block + first_in_block;
    if (first >= item.queries) return;
    const int first_dimension = L::kSharesQueries ? slice * L::kSliceSize : 0;
    const uint32_t queries = shared_address(shared) + swizzled_offset(L::kSize, first_in_block, first_dimension / 8);
    QueryWarp<L> warp(work, item, kv_head, first + threadIdx.x % kWarpgroupThreads / kWarpSize * 16, slice);
    if constexpr (L::kFused) {
      prepare_own_heads<L>(work, item, kv_head, shared, ring.stored());
    } else {
      await_inputs();
      copy_queries<L>(queries, work.query(item.first_query + first, kv_head) + first_dimension, item.queries - first);
    }
    publish_shared();
    sync_threads<kWarpgroupThreads>(kOwnBarrier + warpgroup);
    const bool two = L::kTileQueries > kWarpgroupQueries && item.queries > first_of_block + kWarpgroupQueries;
    multiply_steps(warp, ring, queries, exchange, item.lo, bulk_end, warpgroup, two);
    if constexpr (L::kFused) {
      if (item.folds_from >= 0) fold_sent_partials<L>(work, item, kv_head, slice);
    }
    if (ring.paired()) sync_cluster();  // The other block may yet arrive at this one's barriers.
  }
#endif
}

}  // namespace

// These two are not private to the file, or nvcc would warn of unused members when it compiles for other GPUs.
template <int kTiling, bool kFp8>
struct Sm90Layout : TileShape<kTiling, kFp8> {
  using Shape = TileShape<kTiling, kFp8>;
  static_assert(Shape::kStepKeys == 64);

  static constexpr int kWarpgroups = kAttentionTilings[kTiling].kernel == AttentionKernel::kSm90Wide ? 2 : 1;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;

  // Each thread starts with kRegisters, and the copying ones pass some on. Widening FP8 takes more than copying does.
  static constexpr int kRegisters = kWarpgroups > 1 ? 168 : 128;
  static constexpr int kCopyRegisters = !kFp8 ? 40 : kWarpgroups > 1 ? 72 : 64;
  static constexpr int kMultiplyRegisters = kRegisters + (kRegisters - kCopyRegisters) / kWarpgroups;

  static constexpr bool kSharesQueries = kWarpgroups > 1 && Shape::kSlices > 1;
  static constexpr int kLogitSize = kSharesQueries ? Shape::kSliceSize : Shape::kSize;   // For a warpgroup.
  static constexpr int kValueSize = kWarpgroups > 1 ? Shape::kSize : Shape::kSliceSize;  // For the block.

  static constexpr int bytes(int size) { return Shape::kStepKeys * size * 2; }
  static constexpr int kQueryBytes = Shape::kTileQueries * Shape::kSize * 2;
  static constexpr int kExchangeBytes = kSharesQueries ? 2 * kLogitBytes : 0;
  static constexpr int kStepBytes = bytes(Shape::kSize) + bytes(kValueSize);
  static constexpr int kSharedBytes = kQueryBytes + kExchangeBytes + Shape::kStages / 2 * kStepBytes;

  static auto kernel() { return attend_kernel<Sm90Layout>; }
};

template <int kTiling, bool kFp8>
struct FusedLayout : Sm90Layout<kTiling, kFp8> {
  static constexpr bool kFused = true;

  static auto kernel() { return attend_kernel<FusedLayout>; }
};

void attend_sm90(Queue& queue, const AttentionPlan& plan, const AttentionWork& work) {
  if (plan.fused) return launch_tiling<FusedLayout, AttentionKernel::kSm90Narrow>(queue, plan, work);
  launch_tiling<Sm90Layout, AttentionKernel::kSm90Narrow>(queue, plan, work);
  launch_tiling<Sm90Layout, AttentionKernel::kSm90Wide>(queue, plan, work);
}

}  // namespace stretto::cuda
