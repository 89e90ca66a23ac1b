// Prepares all heads in a launch of its own: queries go to a workspace as BF16, keys and values to their slots.
#include "backend/cuda/attention/prepare.cuh"

namespace stretto::cuda {
namespace {

constexpr int kWarps = 4;

// Beyond this many blocks for each SM, a warp takes several heads and reuses its angles.
constexpr int kBlocksPerSm = 4;

struct Preparation {
  AttentionShape shape;
  PlaneLayout plane;
  int first_head;  // A row's heads are numbered through q, k and v.
  int end_head;
  const KvSlot* slots;
  uint16_t* queries;
};

// A warp for each head.
template <int kSize, bool kFp8>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    prepare_kernel(const __grid_constant__ Attention op, Preparation work) {
  using Preparer = HeadPreparer<kSize>;
  __shared__ typename Preparer::Exchange exchange[kWarps];
  release_next_kernel();
  const int heads = work.shape.heads;
  const int group = heads / work.shape.kv_heads;
  const int row = blockIdx.x;
  const int warp = threadIdx.x / kWarpSize;
  const KvSlot slot = work.slots[row];
  const int end_head = slot.page == nullptr ? min(heads, work.end_head) : work.end_head;
  Preparer preparer(op, work.shape, row, exchange[warp]);

  await_inputs();
  int head = work.first_head + blockIdx.y * kWarps + warp;
  if (head >= end_head) return;
  preparer.load_angles();
  for (auto next = preparer.load(head); head < end_head; head += gridDim.y * kWarps) {
    auto values = next;
    if (head + gridDim.y * kWarps < end_head) next = preparer.load(head + gridDim.y * kWarps);
    preparer.transform(head, values);
    if (head < heads) {
      const int64_t query = (head / group * gridDim.x + row) * int64_t{group} + head % group;
#pragma unroll
      for (int i = 0; i < Preparer::kPerLane; i += 4) {
        if (lane_dimension(i) >= work.plane.size) break;
        *reinterpret_cast<uint2*>(work.queries + query * work.plane.size + lane_dimension(i)) = {
            pack_bf16(values.x[i], values.x[i + 1]), pack_bf16(values.x[i + 2], values.x[i + 3])};
      }
    } else {
      preparer.store_kv(head, values, {work.plane.size, kFp8}, slot);
    }
  }
}

template <bool kFp8>
auto kernel_for(int size) {
  return size <= 128 ? prepare_kernel<128, kFp8> : size <= 256 ? prepare_kernel<256, kFp8> : prepare_kernel<512, kFp8>;
}

}  // namespace

void prepare_heads(Queue& queue, const Attention& op, uint16_t* queries) {
  const AttentionPlan& plan = *op.plan;
  const Preparation work{.shape = plan.shape,
                         .plane = plane_layout(queue.device(), plan.shape),
                         .first_head = op.q ? 0 : plan.shape.heads,
                         .end_head = plan.shape.heads + (op.k ? 2 * plan.shape.kv_heads : 0),
                         .slots = plan.slots,
                         .queries = queries};
  const int blocks_per_row = std::min(ceil_div(work.end_head - work.first_head, kWarps),
                                      ceil_div(kBlocksPerSm * queue.device().sm_count, plan.row_count));
  const auto kernel = work.plane.fp8 ? kernel_for<true>(work.plane.size) : kernel_for<false>(work.plane.size);
  queue.launch("prepare_heads", kernel, dim3(plan.row_count, blocks_per_row), kWarps * kWarpSize, 0, op, work);
}

}  // namespace stretto::cuda
