// Attention with wgmma, for few queries. A block is one warpgroup; its 64 queries stay in shared memory.
#include "backend/cuda/attention/panels_sm90.cuh"
#include "backend/cuda/attention/prepare.cuh"

namespace stretto::cuda {
namespace {

#if __CUDA_ARCH__ == 900

// Begins a block of a fused plan: prepares its queries in shared memory, and starts the stream once the new key and
// value are stored, if they are among its own. Blocks for different slices store the same bits.
template <class L>
__device__ __forceinline__ void prepare_own_heads(const AttentionWork& work, const AttentionItem& item, int kv_head,
                                                  std::byte* queries, KvStream<L>& stream) {
  constexpr int kWarps = L::kThreads / kWarpSize;
  constexpr int kPerLane = L::kSize / kWarpSize;
  constexpr int kHeadsPerWarp = ceil_div(kMaxFusedGroup + 2, kWarps);
  using Preparer = HeadPreparer<kPerLane>;
  __shared__ float exchange[kWarps][L::kSize];
  const int warp = threadIdx.x / kWarpSize;
  const int row = work.row_of_query(item.first_query);
  const KvSlot slot = work.slots[row];
  const bool stores = work.op.k.data != nullptr && work.rows[row].slot >= item.lo && work.rows[row].slot < item.hi;
  const int count = item.queries + (stores ? 2 : 0);
  const auto head = [&](int i) {
    return i < item.queries ? kv_head * item.queries + i : work.heads + (i - item.queries) * work.kv_heads + kv_head;
  };
  Preparer preparer(work.op, {work.heads, work.kv_heads, work.head_size}, row, exchange[warp]);
  for (int at = threadIdx.x * 16; at < L::bytes(L::kSize); at += L::kThreads * 16) {
    *reinterpret_cast<uint4*>(queries + at) = {};
  }
  __syncthreads();

  await_inputs();
  preparer.load_angles();
  typename Preparer::Head heads[kHeadsPerWarp];
#pragma unroll
  for (int turn = 0; turn < kHeadsPerWarp; ++turn) {
    if (const int i = turn * kWarps + warp; i < count) heads[turn] = preparer.load(head(i));
  }
#pragma unroll 1
  for (int round = 0; round < 2; ++round) {
    if (stores == (round == 1)) stream.start();
    if (round == 1) break;
#pragma unroll
    for (int turn = 0; turn < kHeadsPerWarp; ++turn) {
      const int i = turn * kWarps + warp;
      if (i >= count) break;
      preparer.transform(head(i), heads[turn]);
      if (i >= item.queries) {
        preparer.store_kv(head(i), heads[turn], {L::kSize, L::kFp8}, slot);
        continue;
      }
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        const int dimension = Preparer::dimension(j);
        reinterpret_cast<uint16_t*>(queries + L::offset(L::kSize, i, dimension / 8))[dimension % 8] =
            to_bf16(heads[turn].x[j]);
      }
    }
    if (stores) __syncthreads();
  }
}

// Ends the last block of a split tile in a fused plan. A thread folds four dimensions of a query, as `fold_kernel`
// does.
template <class L>
__device__ __forceinline__ void fold_sent_partials(const AttentionWork& work, const AttentionItem& item, int kv_head,
                                                   int slice) {
  constexpr int kQuads = L::kSliceSize / 4;
  constexpr int kBatch = 10;
  const int64_t stride = work.kv_heads * partial_floats(L::kSize) / 4;
  const int quad = slice * kQuads + threadIdx.x % kQuads;
#pragma unroll 1
  for (int query = threadIdx.x / kQuads; __any_sync(kAllLanes, query < item.queries); query += L::kThreads / kQuads) {
    auto* partial = reinterpret_cast<float4*>(work.partial(item.folds_from + query * item.partial_stride, kv_head));
    SoftmaxState folded;
    float4 sums = {};
#pragma unroll 1
    for (int left = item.partial_stride; left > 0; left -= kBatch, partial += kBatch * stride) {
      const int count = query < item.queries ? left : 0;
      float4* const state = partial + L::kSize / 4 + slice;
      uint4 states[kBatch];
      uint4 parts[kBatch];
      for (uint32_t least = 0; __any_sync(kAllLanes, least == 0);) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          states[i] = i < count ? load_relaxed(state + i * stride) : to_mail({kNoLogit});
          parts[i] = i < count ? load_relaxed(partial + quad + i * stride) : to_mail({});
        }
        least = ~0U;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) least = min(least, min(least_word(states[i]), least_word(parts[i])));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < count) store_relaxed(partial + quad + i * stride, {});
        if (i < count && threadIdx.x % kQuads == 0) store_relaxed(state + i * stride, {});
        sums = Fold(folded, {from_mail(states[i]).x, from_mail(states[i]).y})(sums, from_mail(parts[i]));
      }
    }
    if (const int dimension = dimension_at(4 * quad); query < item.queries && dimension < work.head_size) {
      *reinterpret_cast<uint2*>(work.result(item.first_query + query, kv_head) + dimension) = normalize(sums, folded);
    }
  }
}

#endif

template <class L>
__global__ void __launch_bounds__(L::kThreads) attend_kernel(const __grid_constant__ AttentionWork work) {
#if __CUDA_ARCH__ == 900
  extern __shared__ __align__(1024) std::byte shared[];
  release_next_kernel();
  const int slice = blockIdx.x % L::kSlices;
  const int kv_head = blockIdx.x / L::kSlices % work.kv_heads;
  const AttentionItem item = work.items[blockIdx.x / L::kSlices / work.kv_heads];
  if (item.queries == 0) return;
  const uint32_t queries = shared_address(shared);
  KvStream<L> stream(work, item, kv_head, slice * L::kSliceSize, queries + L::bytes(L::kSize));
  QueryWarp<L> warp(work, item, kv_head, threadIdx.x / kWarpSize * 16, slice);
  stream.prefetch();

  if constexpr (L::kFused) {
    prepare_own_heads(work, item, kv_head, shared, stream);
  } else {
    await_inputs();
    copy_heads<L, L::kTileQueries, L::kSize>(queries, work.query(item.first_query, kv_head), 0, item.queries,
                                             cache_policy(false));
    stream.start();
  }
  const auto next = [&](Plane plane) {
    const uint32_t address = stream.await(plane);
    publish_shared();
    __syncthreads();
    return address;
  };
  // The next copies are requested while the tensor cores work.
  const auto step = [&](int first_key) {
    start_logits<L::kSize>(warp, queries, next(kKeys));
    stream.refill(kKeys);
    await_wgmma();
    pin(warp.logits);
    warp.weigh(first_key);
    pin(warp.weights);
    start_sums(warp, next(kValues));
    stream.refill(kValues);
    await_wgmma();
    pin(warp.chunk_sums);
  };
  warp.run(step, [] {});
  if constexpr (L::kFused) {
    if (item.folds_from >= 0) fold_sent_partials<L>(work, item, kv_head, slice);
  }
#endif
}

template <int kTiling, bool kFp8>
struct Layout : PanelLayout<kTiling, kFp8> {
  using Base = PanelLayout<kTiling, kFp8>;
  static_assert(Base::kTileQueries == kPanelSize);

  static constexpr int kThreads = kWarpgroupThreads;
  static constexpr int kValueSize = Base::kSliceSize;
  static constexpr int kSharedBytes =
      Base::bytes(Base::kSize) + Base::kStages / 2 * (Base::bytes(Base::kSize) + Base::bytes(kValueSize));

  static auto kernel() { return attend_kernel<Layout>; }
};

template <int kTiling, bool kFp8>
struct FusedLayout : Layout<kTiling, kFp8> {
  static constexpr bool kFused = true;

  static auto kernel() { return attend_kernel<FusedLayout>; }
};

}  // namespace

void attend_sm90(Queue& queue, const AttentionPlan& plan, const AttentionWork& work) {
  if (plan.fused) return launch_tiling<FusedLayout, AttentionKernel::kSm90>(queue, plan, work);
  launch_tiling<Layout, AttentionKernel::kSm90>(queue, plan, work);
}

}  // namespace stretto::cuda
