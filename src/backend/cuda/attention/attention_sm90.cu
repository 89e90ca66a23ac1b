// Attention with wgmma, for few queries. A block is one warpgroup; its 64 queries stay in shared memory.
#include "backend/cuda/attention/panels_sm90.cuh"

namespace stretto::cuda {
namespace {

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

  await_inputs();
  copy_heads<L, L::kTileQueries, L::kSize>(queries, work.query(item.first_query, kv_head), 0, item.queries,
                                           cache_policy(false));
  stream.start();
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

}  // namespace

void attend_sm90(Queue& queue, const AttentionPlan& plan, const AttentionWork& work) {
  launch_tiling<Layout, AttentionKernel::kSm90>(queue, plan, work);
}

}  // namespace stretto::cuda
