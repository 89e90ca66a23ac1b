// Attention with wgmma. A block is one warpgroup; its 64 queries stay in shared memory.
#include "backend/cuda/attention/tile.cuh"

#if __CUDA_ARCH__ == 900
#include "backend/cuda/runtime/ptx_sm90.cuh"
#endif

namespace stretto::cuda {
namespace {

// Queries, keys and values lie in panels of 64 rows and 64 dimensions, with the 128-byte swizzle.
constexpr int kPanelSize = 64;
constexpr int kPanelRowBytes = kPanelSize * 2;
constexpr int kPanelBytes = kPanelSize * kPanelRowBytes;

#if __CUDA_ARCH__ == 900

// Starts sums[64, the panel's dimensions] += weights[64, 16] . values[16, 64].
template <int kGroups>
__device__ __forceinline__ void add_panel(float (&sums)[kGroups][4], int panel, const uint32_t (&weights)[4],
                                          uint64_t values) {
  // clang-format off
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" STRETTO_NAMES_64 "}, "
               "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : STRETTO_SUMS_64(panel * kPanelSize / 8)
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]),
                 "l"(values));
  // clang-format on
}

// The next copies are requested while the tensor cores work.
template <class L, int kGroups, class Start>
__device__ __forceinline__ void multiply(KeyStream<L>& stream, Plane plane, float (&sums)[kGroups][4], Start start) {
  const uint32_t address = stream.await(plane);
  publish_shared();
  __syncthreads();
  pin(sums);
  begin_wgmma();
  start(address);
  commit_wgmma();
  stream.refill(plane);
  await_wgmma();
  pin(sums);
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
  KeyStream<L> stream(work, item, kv_head, slice * L::kSliceSize, queries + L::bytes(L::kSize));
  QueryWarp<L> warp(work, item, kv_head, threadIdx.x / kWarpSize * 16, slice);
  stream.prefetch();

  await_inputs();
  copy_heads<L, L::kTileQueries, L::kSize>(queries, work.query(item.first_query, kv_head), 0, item.queries,
                                           cache_policy(false));
  stream.start();
  warp.run([&](int first_key) {
    multiply(stream, kKeys, warp.logits, [&](uint32_t keys) {
#pragma unroll
      for (int i = 0; i < L::kSize / 16; ++i) {
        const int offset = (i / 4 * kPanelBytes + i % 4 * 32) >> 4;
        wgmma(warp.logits, describe_operand(queries, 0) + offset, describe_operand(keys, 0) + offset);
      }
    });
    warp.weigh(first_key);
#pragma unroll
    for (auto& words : warp.weights) asm volatile("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]));
    multiply(stream, kValues, warp.chunk_sums, [&](uint32_t values) {
#pragma unroll
      for (int i = 0; i < L::kStepKeys / 16; ++i) {
#pragma unroll
        for (int panel = 0; panel < L::kSliceSize / kPanelSize; ++panel) {
          add_panel(warp.chunk_sums, panel, warp.weights[i], describe_transposed(values + panel * kPanelBytes, i));
        }
      }
    });
  });
#endif
}

template <int kTiling>
struct Layout : TileShape<kTiling> {
  using Shape = TileShape<kTiling>;
  static_assert(Shape::kTileQueries == kPanelSize && Shape::kStepKeys == kPanelSize);

  static constexpr int offset(int /*size*/, unsigned row, unsigned piece) {
    return piece / 8 * kPanelBytes + row * kPanelRowBytes + (piece ^ row) % 8 * 16;
  }
  static constexpr int bytes(int size) { return size / kPanelSize * kPanelBytes; }

  static constexpr int kThreads = kWarpgroupThreads;
  static constexpr int kValueSize = Shape::kSliceSize;
  static constexpr int kSharedBytes =
      bytes(Shape::kSize) + Shape::kStages / 2 * (bytes(Shape::kSize) + bytes(kValueSize));

  static auto kernel() { return attend_kernel<Layout>; }
};

}  // namespace

void attend_sm90(Queue& queue, const AttentionPlan& plan, const AttentionWork& work) {
  launch_tiling<Layout, true>(queue, plan, work);
}

}  // namespace stretto::cuda
