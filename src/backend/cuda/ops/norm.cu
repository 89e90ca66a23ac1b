// RMS norms. Those that follow one another over the same rows, as Gemma's do, share a launch.
#include <algorithm>
#include <array>
#include <span>

#include "backend/cuda/ops/row_ops.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace stretto::cuda {
namespace {

// A thread of the norm takes this many runs of four columns at a time, so that their loads are in flight together.
constexpr int kNormQuads = 2;
constexpr int kMaxNormThreads = 512;
constexpr int kMaxChain = 4;
constexpr int kMaxShortThreads = 384;  // Up to here, a thread has the registers to keep its columns along a chain.

// Where a norm of a chain can find its x.
enum class Source : int32_t { kMemory, kLastInput, kLastOutput };

struct NormChain {
  int count = 0;
  Source sources[kMaxChain + 1] = {};
  Norm ops[kMaxChain];  // Last, as LaunchList needs.
};

// Columns [column, column + 4) of `size` values, with `missing` past the end or if there are none.
template <bool kAligned>
__device__ float4 load_quad(const float* values, int column, int size, float missing) {
  if (values == nullptr || column >= size) return {missing, missing, missing, missing};
  if constexpr (kAligned) return *reinterpret_cast<const float4*>(values + column);
  const auto at = [&](int i) { return column + i < size ? values[column + i] : missing; };
  return {at(0), at(1), at(2), at(3)};
}

template <bool kAligned>
__device__ void store_quad(const Rows& out, int row, int column, int end, float4 quad) {
  if constexpr (!kAligned) {
    const float values[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < end) store_element(out, row, column + i, values[i]);
    }
  } else if (column < end && out.element == Element::kF32) {
    *reinterpret_cast<float4*>(row_of<float>(out, row) + column) = quad;
  } else if (column < end) {
    *reinterpret_cast<uint2*>(row_of<uint16_t>(out, row) + column) = {pack_bf16(quad.x, quad.y),
                                                                      pack_bf16(quad.z, quad.w)};
  }
}

using WarpSums = float[kMaxNormThreads / kWarpSize];

__device__ float block_sum(float value, WarpSums& sums) {
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_sum(value);
  if (lane == 0) sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / kWarpSize ? sums[lane] : 0.0F);
}

__device__ float sum_of_squares(float4 x) { return fmaf(x.x, x.x, x.y * x.y) + fmaf(x.z, x.z, x.w * x.w); }

__device__ float4 scaled(const Norm& op, float inverse, float4 x, float4 weight, float4 residual) {
  const auto one = [&](float value, float w, float r) { return op.scale * fmaf(value * inverse, w, r); };
  return {one(x.x, weight.x, residual.x), one(x.y, weight.y, residual.y), one(x.z, weight.z, residual.z),
          one(x.w, weight.w, residual.w)};
}

template <bool kAligned>
__device__ void normalize(const Norm& op, WarpSums& sums) {
  const int row = blockIdx.x;
  const int first = blockIdx.y * op.group;
  const int quad_stride = blockDim.x * 4;
  const float* x = row_of<float>(op.x, row) + first;
  const float* weight = row_of<float>(op.weight, 0);
  const float* residual = op.residual.data == nullptr ? nullptr : row_of<float>(op.residual, row) + first;

  // The sum goes from the last columns to the first, which are then at hand for writing.
  const int round_stride = kNormQuads * quad_stride;
  float4 values[kNormQuads];
  float4 weights[kNormQuads];
  const auto load = [&](int round) {
#pragma unroll
    for (int i = 0; i < kNormQuads; ++i) {
      const int column = round + i * quad_stride + threadIdx.x * 4;
      values[i] = load_quad<kAligned>(x, column, op.group, 0);
      weights[i] = load_quad<kAligned>(weight, column, op.group, 1);
    }
  };
  float squares = 0;
  for (int round = (op.group - 1) / round_stride * round_stride; round >= 0; round -= round_stride) {
    load(round);
    for (const float4& quad : values) squares += sum_of_squares(quad);
  }
  const float inverse = rsqrtf(block_sum(squares, sums) / op.group + op.epsilon);

  for (int round = 0; round < op.group; round += round_stride) {
    if (round > 0) load(round);
#pragma unroll
    for (int i = 0; i < kNormQuads; ++i) {
      const int column = round + i * quad_stride + threadIdx.x * 4;
      const float4 r = load_quad<kAligned>(residual, column, op.group, 0);
      store_quad<kAligned>(op.out, row, first + column, first + op.group,
                           scaled(op, inverse, values[i], weights[i], r));
    }
  }
}

// Lets the next kernel start, and asks for the weights while the last one ends.
__device__ void begin_chain(const NormChain& chain) {
  release_next_kernel();
#pragma unroll 1
  for (int i = 0; i < chain.count; ++i) {
    const float* weight = row_of<float>(chain.ops[i].weight, 0);
    if (const int line = threadIdx.x * 8; weight != nullptr && line < chain.ops[i].group) prefetch_to_l2(weight + line);
  }
  await_inputs();
}

// A block for each group of each row. Its size depends on the group's alone, and so does the order of the sum. A thread
// has the same columns all along the chain, so it reads only what it wrote itself. The bounds leave enough registers
// for the next matmul to start beside it.
template <bool kAligned>
__global__ void __launch_bounds__(kMaxNormThreads, 4) norm_kernel(const __grid_constant__ NormChain chain) {
  __shared__ WarpSums sums[kMaxChain];
  begin_chain(chain);
#pragma unroll 1
  for (int i = 0; i < chain.count; ++i) normalize<kAligned>(chain.ops[i], sums[i]);
}

// The same bits for groups that one round covers. Each norm waits for memory once at most, rather than twice.
__global__ void __launch_bounds__(kMaxShortThreads, 4) short_norm_kernel(const __grid_constant__ NormChain chain) {
  __shared__ WarpSums sums[kMaxChain];
  begin_chain(chain);
  const int row = blockIdx.x;
  const int size = chain.ops[0].group;
  const int first = blockIdx.y * size;
  const auto column = [](int quad) { return static_cast<int>(quad * blockDim.x + threadIdx.x) * 4; };
  float4 values[kNormQuads] = {};
  float squares = 0;
#pragma unroll 1
  for (int link = 0; link < chain.count; ++link) {
    const Norm& op = chain.ops[link];
    const float* residual = op.residual.data == nullptr ? nullptr : row_of<float>(op.residual, row) + first;
    float4 weights[kNormQuads];
    float4 residuals[kNormQuads];
#pragma unroll
    for (int i = 0; i < kNormQuads; ++i) {
      if (chain.sources[link] == Source::kMemory) {
        values[i] = load_quad<true>(row_of<float>(op.x, row) + first, column(i), size, 0);
      }
      weights[i] = load_quad<true>(row_of<float>(op.weight, 0), column(i), size, 1);
      residuals[i] = load_quad<true>(residual, column(i), size, 0);
    }
    if (chain.sources[link] != Source::kLastInput) {
      squares = 0;
      for (const float4& quad : values) squares += sum_of_squares(quad);
      squares = block_sum(squares, sums[link]);
    }
    const float inverse = rsqrtf(squares / size + op.epsilon);
#pragma unroll
    for (int i = 0; i < kNormQuads; ++i) {
      const float4 result = scaled(op, inverse, values[i], weights[i], residuals[i]);
      store_quad<true>(op.out, row, first + column(i), first + size, result);
      if (chain.sources[link + 1] == Source::kLastOutput && column(i) < size) values[i] = result;
    }
  }
}

bool holds_aligned_quads(const Rows& rows) {
  return reinterpret_cast<uintptr_t>(rows.data) % (4 * element_bytes(rows.element)) == 0 && rows.stride % 4 == 0;
}

const std::byte* end_of(const Rows& rows) { return rows.slice(rows.count - 1, 1).columns(rows.width, 0).data; }

// Whether whatever the two share belongs to the same thread in both.
bool same_or_apart(const Rows& a, const Rows& b) {
  if (!a || !b || end_of(a) <= b.data || end_of(b) <= a.data) return true;
  return a.data == b.data && a.count == b.count && a.width == b.width && a.stride == b.stride && a.element == b.element;
}

bool clear_of_output(const Norm& op, const Rows& out) {
  return std::ranges::all_of(std::array{op.x, op.weight, op.residual, op.out},
                             [&](const Rows& rows) { return same_or_apart(rows, out); });
}

bool can_extend(const NormChain& chain, const Norm& op) {
  return chain.count < kMaxChain && std::ranges::all_of(std::span(chain.ops, chain.count), [&](const Norm& earlier) {
           return earlier.x.count == op.x.count && earlier.x.width == op.x.width && earlier.group == op.group &&
                  clear_of_output(op, earlier.out) && clear_of_output(earlier, op.out);
         });
}

// Rows of one chain that start at one address are the same rows.
Source source_after(const Norm& last, const Norm& op) {
  if (op.x.data == last.out.data) return Source::kLastOutput;
  return op.x.data == last.x.data && op.x.stride == last.x.stride ? Source::kLastInput : Source::kMemory;
}

}  // namespace

void norm(Queue& queue, const Norm& op) {
  if (op.x.count == 0) return;
  Norm grouped = op;
  if (grouped.group == 0) grouped.group = op.x.width;
  const bool aligned = grouped.group % 4 == 0 && holds_aligned_quads(op.x) && holds_aligned_quads(op.weight) &&
                       holds_aligned_quads(op.residual) && holds_aligned_quads(op.out);
  const int threads = std::min(round_up(ceil_div(grouped.group, 4 * kNormQuads), kWarpSize), kMaxNormThreads);
  void (*const kernel)(NormChain) = !aligned                     ? norm_kernel<false>
                                    : threads > kMaxShortThreads ? norm_kernel<true>
                                                                 : short_norm_kernel;
  if (auto chain = queue.recorded().last_argument(kernel); chain && can_extend(*chain, grouped)) {
    chain->sources[chain->count] = source_after(chain->ops[chain->count - 1], grouped);
    chain->ops[chain->count++] = grouped;
    return queue.recorded().replace_last_argument(*chain);
  }
  queue.launch("norm", kernel, dim3(op.x.count, op.x.width / grouped.group), threads, 0,
               {.count = 1, .ops = {grouped}});
}

}  // namespace stretto::cuda
