// Attention with wgmma. A block's last warpgroup copies keys and values into a ring, and the others multiply, with 64
// queries each in shared memory. A narrow block has one of those and a wide block two, so that one's softmax overlaps
// the other's matmuls. A head of two slices takes a cluster of two such blocks, with a slice each.
#include "backend/cuda/attention/tile.cuh"

#if __CUDA_ARCH__ == 900
#include "backend/cuda/attention/fused_sm90.cuh"
#include "backend/cuda/attention/kv_ring_sm90.cuh"
#include "backend/cuda/attention/logit_exchange_sm90.cuh"
#endif

namespace stretto::cuda {
namespace {

#if __CUDA_ARCH__ == 900

constexpr int kWarpgroupQueries = 64;

// Hardware barriers, by the first of a number for each warpgroup.
constexpr int kOwnBarrier = 1;
constexpr int kTurnBarrier = 3;

// A warpgroup's queries, as the first operand of its logits. wgmma reads shared memory no faster than it multiplies 64
// keys, so where there is room they move to registers.
template <class L>
class Queries {
 public:
  __device__ explicit Queries(uint32_t address) : address_(address) {
    if constexpr (L::kHoldsQueries) {
      const unsigned row = threadIdx.x % kWarpgroupThreads / kWarpSize * 16 + threadIdx.x % 16;
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        load_matrices(held_[i], address + swizzled_offset(L::kKeySize, row, 2 * i + threadIdx.x % kWarpSize / 16));
      }
    }
  }

  // Starts logits = queries . keys^T over L::kKeySize dimensions.
  __device__ __forceinline__ void start_logits(QueryWarp<L>& warp, uint32_t keys) const {
    pin(warp.logits);
    begin_wgmma();
    multiply<false>(warp, keys, 0);
#pragma unroll
    for (int i = 1; i < kSteps; ++i) multiply<true>(warp, keys, i);
    commit_wgmma();
  }

 private:
  static constexpr int kSteps = L::kKeySize / 16;

  template <bool kAdd>
  __device__ __forceinline__ void multiply(QueryWarp<L>& warp, uint32_t keys, int step) const {
    const auto describe = [&](uint32_t address) {
      return describe_operand(address, 0, group_bytes(L::kKeySize)) + ((step / 4 * kPanelBytes + step % 4 * 32) >> 4);
    };
    if constexpr (L::kHoldsQueries) {
      wgmma<kAdd>(warp.logits, held_[step], describe(keys));
    } else {
      wgmma<kAdd>(warp.logits, describe(address_), describe(keys));
    }
  }

  uint32_t address_;
  uint32_t held_[kSteps][4];
};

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

// Copies L::kKeySize dimensions of a warpgroup's queries, with zeros after the first `count`.
template <class L>
__device__ __forceinline__ void copy_queries(uint32_t to, const uint16_t* from, int count) {
  constexpr int kRowPieces = L::kKeySize / 8;
  const unsigned piece = threadIdx.x % kRowPieces;
#pragma unroll
  for (int done = 0; done < kWarpgroupQueries; done += kWarpgroupThreads / kRowPieces) {
    const int row = done + threadIdx.x % kWarpgroupThreads / kRowPieces;
    copy_async(to + swizzled_offset(L::kKeySize, row, piece), from + row * L::kSize + piece * 8,
               row < count ? kPieceBytes : 0);
  }
  commit_copies();
  await_copies<0>();
}

// Two warpgroups take the tensor cores in turn, for one step's logits and the last one's sums. Left alone they would
// share them, and then leave them idle during both softmaxes.
class TensorCoreTurns {
 public:
  __device__ TensorCoreTurns(bool shared, int warpgroup) : shared_(shared), warpgroup_(warpgroup) {
    if (warpgroup == 1) pass();
  }
  __device__ ~TensorCoreTurns() {
    if (warpgroup_ == 0) take();
  }

  __device__ void take() {
    if (shared_) sync_threads<2 * kWarpgroupThreads>(kTurnBarrier + warpgroup_);
  }
  __device__ void pass() {
    if (shared_) signal_threads<2 * kWarpgroupThreads>(kTurnBarrier + (warpgroup_ ^ 1));
  }

 private:
  bool shared_;
  int warpgroup_;
};

// Takes a warpgroup through its item. The keys in [lo, bulk_end) came by bulk copies. With L::kOverlaps, a step's sums
// start behind the next step's logits, and so overlap their softmax.
template <class L>
__device__ __forceinline__ void multiply_steps(QueryWarp<L>& warp, KvRing<L> ring, const Queries<L>& queries,
                                               LogitExchange<L> exchange, int lo, int bulk_end, int warpgroup,
                                               bool takes_turns) {
  TensorCoreTurns turns(takes_turns, warpgroup);
  bool by_lanes = false;  // Of the ring's step, which is that of the last logits.
  const auto start_logits = [&](const KvRing<L>& at, int first_key) {
    const bool gathered = L::kFp8 || first_key < lo || first_key + L::kStepKeys > bulk_end;
    const uint32_t keys = at.await_full(kKeys, gathered);
    turns.take();
    queries.start_logits(warp, keys);
    return gathered;
  };
  const auto weigh = [&](const KvRing<L>& at, int first_key) {
    pin(warp.logits);
    at.release(at.free(kKeys));
    if constexpr (L::kHalves) exchange.add_other_half(warp);
    return warp.exponentiate(first_key);
  };
  const auto finish_sums = [&] {
    await_wgmma();
    pin(warp.chunk_sums);
    ring.release(ring.free(kValues));
    ring.advance();
  };
  const auto begin = [&](int first_key) {
    by_lanes = start_logits(ring, first_key);
    turns.pass();
    await_wgmma();
    const float2 shares = weigh(ring, first_key);
    warp.pack_weights();
    pin(warp.weights);
    return shares;
  };
  const auto step = [&](int first_key) {
    KvRing<L> next = ring;
    next.advance();
    const bool next_by_lanes = start_logits(next, first_key);
    start_sums(warp, ring.await_full(kValues, by_lanes));
    by_lanes = next_by_lanes;
    turns.pass();
    await_wgmma<1>();
    const float2 shares = weigh(next, first_key);
    pin(warp.logits);
    finish_sums();
    warp.pack_weights();
    pin(warp.weights);
    warp.rescale(shares);
  };
  const auto settle = [&] {
    const uint32_t values = ring.await_full(kValues, by_lanes);
    turns.take();
    start_sums(warp, values);
    turns.pass();
    finish_sums();
  };
  if constexpr (L::kOverlaps) {
    warp.run(begin, step, settle);
  } else {
    const auto whole_step = [&](int first_key) {
      warp.rescale(begin(first_key));
      settle();
    };
    warp.run(nullptr, whole_step, [] {});
  }
}

#endif

// Blocks are numbered [item][KV head][slice][block of a pair].
template <class L>
__global__ void __launch_bounds__(L::kThreads, L::kWarpgroups > 1 ? 1 : 2)
    attend_kernel(const __grid_constant__ AttentionWork work) {
#if __CUDA_ARCH__ == 900
  constexpr int kBlockSlices = L::kSize / L::kValueSize;
  extern __shared__ __align__(1024) std::byte shared[];
  __shared__ RingBarriers<L> barriers;
  __shared__ ExchangeBarriers exchange_barriers;
  release_next_kernel();
  const bool clustered = L::kMayPair && work.cluster_blocks > 1;
  const unsigned index = clustered ? blockIdx.x / 2 : blockIdx.x;
  const int first_of_block = clustered ? blockIdx.x % 2 * L::kTileQueries : 0;
  const int slice = index % kBlockSlices;
  const int kv_head = index / kBlockSlices % work.kv_heads;
  const int item_index = index / kBlockSlices / work.kv_heads;
  const AttentionItem item = work.items[item_index];
  if (item.queries <= first_of_block) return;
  const uint32_t exchange = shared_address(shared) + L::kQueryBytes;
  const KvRing<L> ring(exchange + L::kExchangeBytes, barriers, item.queries > L::kTileQueries);
  if constexpr (L::kHalves) LogitExchange<L>::initialize(exchange_barriers);
  ring.initialize(ceil_div(item.queries, kWarpgroupQueries) * kStrips);
  const int bulk_end = L::kFused ? new_key_slot(work, item) : item.in_place_end();

  // The shuffle tells the compiler that branches on this do not diverge.
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupThreads, 0);
  if (warpgroup == L::kWarpgroups) {
    shrink_registers<L::kCopyRegisters>();
    const KvCursor<L> cursor(work, item, item_index, kv_head);
    cursor.template prefetch<kWarpgroupThreads>();
    await_inputs();
    StripCopier<L>(cursor, ring, item, bulk_end, slice * L::kValueSize).run();
  } else {
    grow_registers<L::kMultiplyRegisters>();
    const int first_in_block = warpgroup * kWarpgroupQueries;
    const int first = first_of_block + first_in_block;
    if (first >= item.queries) return;
    const int first_dimension = L::kHalves ? slice * L::kSliceSize : 0;
    const uint32_t queries = shared_address(shared) + swizzled_offset(L::kKeySize, first_in_block, 0);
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
    multiply_steps(warp, ring, Queries<L>(queries), LogitExchange<L>(exchange, exchange_barriers), item.lo, bulk_end,
                   warpgroup, two);
    if constexpr (L::kFused) {
      if (item.folds_from >= 0) fold_sent_partials<L>(work, item, kv_head, slice);
    }
    if (ring.paired() || L::kHalves) sync_cluster();  // The other block may yet arrive at this one's barriers.
  }
#endif
}

}  // namespace

// These two are not private to the file, or nvcc would warn of unused members when it compiles for other GPUs.
template <int kTiling, bool kFp8>
struct Sm90Layout : TileShape<kTiling, kFp8> {
  using Shape = TileShape<kTiling, kFp8>;
  static_assert(Shape::kStepKeys == 64);

  static constexpr int kWarpgroups = kAttentionTilings[kTiling].is_wide() ? 2 : 1;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;

  // Each thread starts with kRegisters, and the copying ones pass some on. Widening FP8 takes more than copying does.
  static constexpr int kRegisters = kWarpgroups > 1 ? 168 : 128;
  static constexpr int kCopyRegisters = !kFp8 ? 40 : kWarpgroups > 1 ? 72 : 64;
  static constexpr int kMultiplyRegisters = kRegisters + (kRegisters - kCopyRegisters) / kWarpgroups;

  static constexpr bool kHalves = kAttentionTilings[kTiling].kernel == AttentionKernel::kSm90Halves;
  static constexpr bool kMayPair = !kFp8 && !kHalves;

  // Each of these takes registers that some layouts lack.
  static constexpr bool kOverlaps = kWarpgroups > 1 || !kFp8;
  static constexpr bool kHoldsQueries = kWarpgroups > 1 && Shape::kSize == 128 && !kFp8;

  // The dimensions of the keys and of the values that the block reads.
  static constexpr int kKeySize = kHalves ? Shape::kSliceSize : Shape::kSize;
  static constexpr int kValueSize = Shape::kSliceSize;

  static constexpr int bytes(int size) { return Shape::kStepKeys * size * 2; }
  static constexpr int kQueryBytes = Shape::kTileQueries * kKeySize * 2;
  static constexpr int kExchangeBytes = kHalves ? Shape::kTileQueries * Shape::kStepKeys * sizeof(float) : 0;
  static constexpr int kStepBytes = bytes(kKeySize) + bytes(kValueSize);
  static constexpr int kSharedBytes = kQueryBytes + kExchangeBytes + Shape::kStages / 2 * kStepBytes;

  // A small block that is given half of an SM's shared memory, so as to run alone, has room for one more step in its
  // ring.
  static constexpr int kMostSteps = Shape::kStages / 2 + (kWarpgroups == 1 && Shape::kSize <= 128);

  static auto kernel() { return attend_kernel<Sm90Layout>; }
};

template <int kTiling, bool kFp8>
struct FusedLayout : Sm90Layout<kTiling, kFp8> {
  static constexpr bool kFused = true;
  static constexpr bool kMayPair = false;

  static auto kernel() { return attend_kernel<FusedLayout>; }
};

void attend_sm90(Queue& queue, const AttentionPlan& plan, const AttentionWork& work) {
  if (plan.fused) return launch_tiling<FusedLayout, AttentionKernel::kSm90Narrow>(queue, plan, work);
  launch_tiling<Sm90Layout, AttentionKernel::kSm90Narrow>(queue, plan, work);
  launch_tiling<Sm90Layout, AttentionKernel::kSm90Wide>(queue, plan, work);
  launch_tiling<Sm90Layout, AttentionKernel::kSm90Halves>(queue, plan, work);
}

}  // namespace stretto::cuda
