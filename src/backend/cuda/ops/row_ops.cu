#include "backend/cuda/ops/row_ops.h"

#include "backend/cuda/matmul/weight_formats.cuh"
#include "backend/cuda/ops/activation.cuh"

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

void combine(Queue& queue, const Combine& op) {
  launch_over(queue, "combine", combine_kernel, op.out.count, op.out.width, op);
}

void gate(Queue& queue, const Gate& op) { launch_over(queue, "gate", gate_kernel, op.out.count, op.out.width, op); }

}  // namespace stretto::cuda
