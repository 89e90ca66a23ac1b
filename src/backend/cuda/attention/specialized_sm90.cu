// Attention with wgmma, for many queries or the widest heads. One warpgroup copies keys and values into a ring, and two
// multiply. They take 64 queries each, so that L2 serves each key half as often and one's softmax overlaps the other's
// matmuls. If the head has two slices they take the same 64 queries and a slice each instead.
#include "backend/cuda/attention/panels_sm90.cuh"

namespace stretto::cuda {
namespace {

constexpr int kBarrierBytes = 16;  // For each stage.
constexpr int kLogitBytes = kPanelSize * kPanelSize * sizeof(float);

#if __CUDA_ARCH__ == 900

// The planes of K and V take the stages in turn. Each stage has a barrier that says it is full, and one that says it is
// free.
template <class L>
struct Ring {
  uint32_t shared;

  __device__ uint32_t stage(unsigned plane) const {
    return shared + L::kQueryBytes + plane % L::kStages * L::bytes(L::kSize);
  }
  __device__ uint32_t exchange() const { return stage(0) + L::kStages * L::bytes(L::kSize); }
  __device__ uint32_t full(unsigned plane) const {
    return exchange() + L::kExchangeBytes + plane % L::kStages * kBarrierBytes;
  }
  __device__ uint32_t free(unsigned plane) const { return full(plane) + kBarrierBytes / 2; }

  __device__ void await_free(unsigned plane) const { await_phase(free(plane), plane / L::kStages % 2 ^ 1); }
  __device__ uint32_t await_full(unsigned plane) const {
    await_phase(full(plane), plane / L::kStages % 2);
    publish_shared();  // Orders the copies, which the barrier has shown to this thread, before its wgmma.
    return stage(plane);
  }
  __device__ void release(unsigned plane) const {
    if (threadIdx.x % kWarpSize == 0) arrive(free(plane));
  }
};

template <class L>
__device__ __forceinline__ void copy_planes(const AttentionWork& work, const AttentionItem& item, int kv_head,
                                            Ring<L> ring) {
  // FP8 planes are widened this many requests after their own, by when they have usually arrived.
  constexpr unsigned kLag = L::kStages / 2 - 1;
  KvStream<L> stream(work, item, kv_head, 0, ring.stage(0));
  stream.prefetch();
  await_inputs();
#pragma unroll 1
  for (int first = 0; first < item.queries; first += kPanelSize) {
    copy_heads<L, kPanelSize, L::kSize>(ring.shared + first * L::kSize * 2,
                                        work.query(item.first_query + first, kv_head), 0, item.queries - first,
                                        cache_policy(false));
  }
  const auto widen = [&](unsigned plane) {
    KvStream<L>::template widen<L::kSize>(ring.stage(plane));
    publish_shared();
    arrive(ring.full(plane));
  };
  unsigned planes = 0;
#pragma unroll 1
  for (; !stream.done(); ++planes) {
    ring.await_free(planes);
    stream.request(planes % 2 == 0 ? kKeys : kValues);
    if constexpr (L::kFp8) {
      await_copies<kLag>();
      if (planes + 1 > kLag) widen(planes - kLag);
    } else {
      arrive_after_copies(ring.full(planes));
    }
  }
  await_copies<0>();
  if constexpr (L::kFp8) {
#pragma unroll 1
    for (unsigned plane = planes - min(planes, kLag); plane < planes; ++plane) widen(plane);
  }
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
  asm volatile("bar.sync 1, %0;" ::"n"(2 * kWarpgroupThreads) : "memory");
#pragma unroll
  for (int group = 0; group < QueryWarp<L>::kKeyGroups; ++group) {
    float other[4];
    load_shared(first + (half ^ 1) * kLogitBytes + group * kWarpgroupThreads * 16, other);
#pragma unroll
    for (int i = 0; i < 4; ++i) warp.logits[group][i] += other[i];
  }
}

template <class L>
__device__ __forceinline__ void multiply_planes(const AttentionWork& work, const AttentionItem& item, int kv_head,
                                                int warpgroup, Ring<L> ring) {
  // With stages to spare, a step's sums are not awaited until the next step's logits have been started behind them.
  constexpr bool kOverlaps = L::kStages > 2;
  const int slice = L::kSlices > 1 ? warpgroup : 0;
  const int first_query = L::kSlices > 1 ? 0 : warpgroup * kPanelSize;
  const uint32_t slice_offset = slice * L::bytes(L::kSliceSize);
  const uint32_t queries = ring.shared + first_query * L::kSize * 2 + slice_offset;
  QueryWarp<L> warp(work, item, kv_head, first_query + threadIdx.x % kWarpgroupThreads / kWarpSize * 16, slice);
  await_inputs();
  unsigned plane = 0;
  const auto settle = [&] {
    await_wgmma();
    pin(warp.chunk_sums);
  };
  const auto step = [&](int first_key) {
    start_logits<L::kSliceSize>(warp, queries, ring.await_full(plane) + slice_offset);
    settle();
    pin(warp.logits);
    if (kOverlaps && plane > 0) ring.release(plane - 1);
    ring.release(plane);
    if constexpr (L::kSlices > 1) add_other_slice(warp, ring.exchange(), (slice + plane / 2) % 2);
    warp.weigh(first_key);
    pin(warp.weights);
    start_sums(warp, ring.await_full(plane + 1) + slice_offset);
    if constexpr (!kOverlaps) {
      settle();
      ring.release(plane + 1);
    }
    plane += 2;
  };
  warp.run(step, settle);
}

#endif

template <class L>
__global__ void __launch_bounds__(L::kThreads, 1) attend_kernel(const __grid_constant__ AttentionWork work) {
#if __CUDA_ARCH__ == 900
  extern __shared__ __align__(1024) std::byte shared[];
  release_next_kernel();
  const int kv_head = blockIdx.x % work.kv_heads;
  const AttentionItem item = work.items[blockIdx.x / work.kv_heads];
  if (item.queries == 0) return;
  const Ring<L> ring{shared_address(shared)};
  const int multipliers = L::kSlices > 1 || item.queries > kPanelSize ? 2 : 1;
  if (threadIdx.x < L::kStages) {
    init_barrier(ring.full(threadIdx.x), L::kCopyThreads);
    init_barrier(ring.free(threadIdx.x), multipliers * kWarpgroupThreads / kWarpSize);
  }
  __syncthreads();
  // The shuffle tells the compiler that branches on this do not diverge.
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupThreads, 0);
  if (warpgroup == 0) {
    shrink_registers<72>();
    copy_planes(work, item, kv_head, ring);
  } else {
    grow_registers<216>();
    if (warpgroup <= multipliers) multiply_planes(work, item, kv_head, warpgroup - 1, ring);
  }
#endif
}

template <int kTiling, bool kFp8>
struct Layout : PanelLayout<kTiling, kFp8> {
  using Base = PanelLayout<kTiling, kFp8>;
  static_assert(Base::kTileQueries * Base::kSlices == 2 * kPanelSize);

  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kValueSize = Base::kSize;
  static constexpr int kQueryBytes = Base::kTileQueries * Base::kSize * 2;
  static constexpr int kExchangeBytes = Base::kSlices > 1 ? 2 * kLogitBytes : 0;
  static constexpr int kSharedBytes =
      kQueryBytes + Base::kStages * (Base::bytes(Base::kSize) + kBarrierBytes) + kExchangeBytes;

  static auto kernel() { return attend_kernel<Layout>; }
};

}  // namespace

void attend_specialized(Queue& queue, const AttentionPlan& plan, const AttentionWork& work) {
  launch_tiling<Layout, AttentionKernel::kSpecialized>(queue, plan, work);
}

}  // namespace stretto::cuda
