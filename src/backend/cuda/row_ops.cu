#include "backend/cuda/row_ops.h"

#include <algorithm>

#include "backend/cuda/activation.cuh"
#include "backend/cuda/weight_formats.cuh"

namespace stretto::cuda {
namespace {

constexpr int kThreads = 256;

// Launches a thread for each of [rows, columns].
template <class... Parameters>
void launch_over(Queue& queue, const char* name, void (*kernel)(Parameters...), int rows, int columns,
                 std::type_identity_t<Parameters>... arguments) {
  if (rows == 0 || columns == 0) return;
  queue.launch(name, kernel, dim3(rows, ceil_div(columns, kThreads)), kThreads, 0, arguments...);
}

__device__ int thread_row() { return blockIdx.x; }
__device__ int thread_column() { return blockIdx.y * kThreads + threadIdx.x; }

__global__ void embed_kernel(PackedMatrix table, const Token* tokens, const Score* scores, float scale, Rows out) {
  begin_kernel();
  Token token = tokens[thread_row()];
  if (is_picked_token(token)) token = scores[picked_index(token)].token;
  const int first = thread_column() * 8;
  if (token < 0 || token >= table.outputs || first >= out.width) return;
  const uint4 chunk = read_weights(table, token, first);
  const uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  const float factor = row_scale(table, token);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float weight = factor * (i % 2 == 0 ? low_bf16(pairs[i / 2]) : high_bf16(pairs[i / 2]));
    if (first + i < out.width) row_of<float>(out, thread_row())[first + i] = scale * weight;
  }
}

__global__ void gather_kernel(const float* const* from, Rows out) {
  begin_kernel();
  const float* source = from[thread_row()];
  const int column = thread_column();
  if (source != nullptr && column < out.width) store_element(out, thread_row(), column, source[column]);
}

__global__ void scatter_kernel(Rows x, float* const* to, int offset) {
  begin_kernel();
  float* target = to[thread_row()];
  const int column = thread_column();
  if (target != nullptr && column < x.width) target[offset + column] = load_element(x, thread_row(), column);
}

__global__ void rotary_angles_kernel(const int32_t* positions, Rows frequencies, float magnitude, Rows out) {
  begin_kernel();
  const int pair = thread_column();
  if (2 * pair >= out.width) return;
  float sine;
  float cosine;
  sincosf(static_cast<float>(positions[thread_row()]) * row_of<float>(frequencies, 0)[pair], &sine, &cosine);
  row_of<float>(out, thread_row())[2 * pair] = magnitude * cosine;
  row_of<float>(out, thread_row())[2 * pair + 1] = magnitude * sine;
}

__global__ void combine_kernel(Combine op) {
  begin_kernel();
  const int column = thread_column();
  if (column >= op.out.width) return;
  float value = op.a_scale * load_element(op.a, thread_row(), column);
  if (op.b.data != nullptr) value += op.b_scale * load_element(op.b, thread_row(), column);
  store_element(op.out, thread_row(), column, value < op.low ? op.low : value > op.high ? op.high : value);
}

__global__ void gate_kernel(Gate op) {
  begin_kernel();
  const int column = thread_column();
  if (column >= op.out.width) return;
  const float gate = load_element(op.gate, thread_row(), op.gate.width == 1 ? 0 : column);
  store_element(op.out, thread_row(), column, load_element(op.x, thread_row(), column) * activate(op.activation, gate));
}

// A thread of the norm takes this many runs of four columns at a time, so that their loads are in flight together.
constexpr int kNormQuads = 2;
constexpr int kMaxNormThreads = 512;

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

__device__ float block_sum(float value) {
  __shared__ float sums[kMaxNormThreads / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_sum(value);
  if (lane == 0) sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / kWarpSize ? sums[lane] : 0.0F);
}

// A block for each group of each row. Its size depends on the group's alone, and so does the order of the sum.
template <bool kAligned>
__global__ void __launch_bounds__(kMaxNormThreads, 3) norm_kernel(Norm op) {
  release_next_kernel();
  const int row = blockIdx.x;
  const int first = blockIdx.y * op.group;
  const int quad_stride = blockDim.x * 4;
  const float* x = row_of<float>(op.x, row) + first;
  const float* weight = row_of<float>(op.weight, 0);
  const float* residual = op.residual.data == nullptr ? nullptr : row_of<float>(op.residual, row) + first;
  if (const int line = threadIdx.x * 8; weight != nullptr && line < op.group) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(weight + line));
  }
  await_inputs();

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
    for (const float4& v : values) squares += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
  }
  const float inverse = rsqrtf(block_sum(squares) / op.group + op.epsilon);

  const auto result = [&](float v, float w, float r) { return op.scale * fmaf(v * inverse, w, r); };
  for (int round = 0; round < op.group; round += round_stride) {
    if (round > 0) load(round);
#pragma unroll
    for (int i = 0; i < kNormQuads; ++i) {
      const int column = round + i * quad_stride + threadIdx.x * 4;
      const float4 v = values[i];
      const float4 w = weights[i];
      const float4 r = load_quad<kAligned>(residual, column, op.group, 0);
      store_quad<kAligned>(
          op.out, row, first + column, first + op.group,
          {result(v.x, w.x, r.x), result(v.y, w.y, r.y), result(v.z, w.z, r.z), result(v.w, w.w, r.w)});
    }
  }
}

bool holds_aligned_quads(const Rows& rows) {
  return reinterpret_cast<uintptr_t>(rows.data) % (4 * element_bytes(rows.element)) == 0 && rows.stride % 4 == 0;
}

}  // namespace

void embed(Queue& queue, const Matrix& table, DeviceSpan<const Token> tokens, float scale, Rows out) {
  launch_over(queue, "embed", embed_kernel, tokens.size, ceil_div(out.width, 8), packed(table), tokens.data,
              queue.scores(), scale, out);
}

void gather(Queue& queue, DeviceSpan<const float* const> from, Rows out) {
  launch_over(queue, "gather", gather_kernel, from.size, out.width, from.data, out);
}

void scatter(Queue& queue, Rows x, DeviceSpan<float* const> to, int offset) {
  launch_over(queue, "scatter", scatter_kernel, to.size, x.width, x, to.data, offset);
}

void rotary_angles(Queue& queue, DeviceSpan<const int32_t> positions, Rows frequencies, float magnitude, Rows out) {
  launch_over(queue, "rotary angles", rotary_angles_kernel, positions.size, out.width / 2, positions.data, frequencies,
              magnitude, out);
}

void norm(Queue& queue, const Norm& op) {
  if (op.x.count == 0) return;
  Norm grouped = op;
  if (grouped.group == 0) grouped.group = op.x.width;
  const bool aligned = grouped.group % 4 == 0 && holds_aligned_quads(op.x) && holds_aligned_quads(op.weight) &&
                       holds_aligned_quads(op.residual) && holds_aligned_quads(op.out);
  const int threads = std::min(round_up(ceil_div(grouped.group, 4 * kNormQuads), kWarpSize), kMaxNormThreads);
  queue.launch("norm", aligned ? norm_kernel<true> : norm_kernel<false>, dim3(op.x.count, op.x.width / grouped.group),
               threads, 0, grouped);
}

void combine(Queue& queue, const Combine& op) {
  launch_over(queue, "combine", combine_kernel, op.out.count, op.out.width, op);
}

void gate(Queue& queue, const Gate& op) { launch_over(queue, "gate", gate_kernel, op.out.count, op.out.width, op); }

}  // namespace stretto::cuda
