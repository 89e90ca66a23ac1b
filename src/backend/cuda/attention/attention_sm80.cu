// Attention with mma.sync. A warp keeps its slice of 16 queries in registers.
#include "backend/cuda/attention/kv_stream_sm80.cuh"

namespace stretto::cuda {
namespace {

template <class L>
using Queries = uint32_t[L::kSliceSize / 16][4];

template <class L>
__device__ void load_queries(const AttentionWork& work, const QueryWarp<L>& warp, int kv_head, int slice,
                             Queries<L>& queries) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto* pairs =
        reinterpret_cast<const uint32_t*>(work.query(warp.query(half), kv_head) + slice * L::kSliceSize);
#pragma unroll
    for (int i = 0; i < L::kSliceSize / 8; ++i) queries[i / 2][i % 2 * 2 + half] = pairs[i * 4 + threadIdx.x % 4];
  }
}

template <class L>
__device__ void multiply_keys(QueryWarp<L>& warp, const Queries<L>& queries, uint32_t slice) {
  const unsigned lane = threadIdx.x % kWarpSize;
  const uint32_t first = slice + L::offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
  for (int i = 0; i < L::kSliceSize / 16; ++i) {
#pragma unroll
    for (int group = 0; group < QueryWarp<L>::kKeyGroups; group += 2) {
      uint32_t keys[4];
      load_matrices(keys, first + L::offset(group * 8, 2 * i));
      mma(warp.logits[group], queries[i], keys[0], keys[1]);
      mma(warp.logits[group + 1], queries[i], keys[2], keys[3]);
    }
  }
}

template <class L>
__device__ void add_values(QueryWarp<L>& warp, uint32_t slice) {
  const unsigned lane = threadIdx.x % kWarpSize;
  const uint32_t first = slice + L::offset(lane % 16, lane / 16);
#pragma unroll
  for (int i = 0; i < L::kStepKeys / 16; ++i) {
#pragma unroll
    for (int group = 0; group < QueryWarp<L>::kValueGroups; group += 2) {
      uint32_t values[4];
      load_matrices_transposed(values, first + L::offset(i * 16, group));
      mma(warp.chunk_sums[group], warp.weights[i], values[0], values[1]);
      mma(warp.chunk_sums[group + 1], warp.weights[i], values[2], values[3]);
    }
  }
}

// With a barrier between these two, every slice ends with the same sum of all slices' logits.
template <class L>
__device__ void share_logits(const QueryWarp<L>& warp, float4* own) {
#pragma unroll
  for (int group = 0; group < QueryWarp<L>::kKeyGroups; ++group) {
    const float(&x)[4] = warp.logits[group];
    own[group * L::kThreads] = {x[0], x[1], x[2], x[3]};
  }
}

template <class L>
__device__ void gather_logits(QueryWarp<L>& warp, const float4* first_slice) {
#pragma unroll
  for (int group = 0; group < QueryWarp<L>::kKeyGroups; ++group) {
    float4 sum = first_slice[group * L::kThreads];
#pragma unroll
    for (int slice = 1; slice < L::kSlices; ++slice) {
      const float4 part = first_slice[group * L::kThreads + slice * kWarpSize];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    float(&x)[4] = warp.logits[group];
    x[0] = sum.x, x[1] = sum.y, x[2] = sum.z, x[3] = sum.w;
  }
}

template <class L>
__global__ void __launch_bounds__(L::kThreads) attend_kernel(const __grid_constant__ AttentionWork work) {
  extern __shared__ float4 shared[];
  release_next_kernel();
  const int kv_head = blockIdx.x % work.kv_heads;
  const AttentionItem item = work.items[blockIdx.x / work.kv_heads];
  if (item.queries == 0) return;
  const int slice = threadIdx.x / kWarpSize % L::kSlices;
  const int first_in_tile = threadIdx.x / kWarpSize / L::kSlices * 16;
  const bool active = first_in_tile < item.queries;
  float4* exchange = shared + L::kStages * L::kStageBytes / sizeof(float4) + threadIdx.x;
  const KvCursor<L> cursor(work, item, blockIdx.x / work.kv_heads, kv_head);
  KvStream<L> stream(cursor, item, shared_address(shared));
  QueryWarp<L> warp(work, item, kv_head, first_in_tile, slice);
  cursor.template prefetch<L::kThreads>();

  await_inputs();
  Queries<L> queries;
  load_queries<L>(work, warp, kv_head, slice, queries);
  stream.start();
  const auto next = [&](Plane plane) { return stream.next(plane) + slice * L::kSliceSize * 2; };
  const auto step = [&](int first_key) {
    const uint32_t keys = next(kKeys);
    warp.clear(warp.logits);
    if (active) multiply_keys<L>(warp, queries, keys);
    if constexpr (L::kSlices > 1) share_logits(warp, exchange);
    const uint32_t values = next(kValues);
    if (!active) return;
    if constexpr (L::kSlices > 1) gather_logits(warp, exchange - slice * kWarpSize);
    const float2 shares = warp.exponentiate(first_key);
    warp.pack_weights();
    warp.rescale(shares);
    add_values(warp, values);
  };
  warp.run(nullptr, step, [] {});
}

template <int kTiling, bool kFp8>
struct Layout : TileShape<kTiling, kFp8> {
  using Shape = TileShape<kTiling, kFp8>;

  // 16 bytes between rows spread them over the banks.
  static constexpr int kRowBytes = Shape::kSize * 2 + kPieceBytes;
  static constexpr int kStageBytes = Shape::kStepKeys * kRowBytes;
  static constexpr int offset(int row, int piece) { return row * kRowBytes + piece * kPieceBytes; }

  static constexpr int kThreads = Shape::kTileQueries / 16 * Shape::kSlices * kWarpSize;
  static constexpr int kExchangeBytes = Shape::kSlices == 1 ? 0 : kThreads * Shape::kStepKeys / 2 * sizeof(float);
  static constexpr int kSharedBytes = Shape::kStages * kStageBytes + kExchangeBytes;
  static_assert(kSharedBytes <= kPortableSharedBytes);

  static auto kernel() { return attend_kernel<Layout>; }
};

}  // namespace

void attend_sm80(Queue& queue, const AttentionPlan& plan, const AttentionWork& work) {
  launch_tiling<Layout, AttentionKernel::kSm80>(queue, plan, work);
}

}  // namespace stretto::cuda
