// The gated delta net in two launches: every row's inputs are activated side by side, and then the rows run in turn
// against a state that stays in registers.
//
// A layer's state is F32: the matrices, [value_heads * value_size, key_size]; the convolution's history,
// [conv_size - 1, channels]; the logged qkv right behind it, so that replaying is only reading further; and the logged
// a and b, [kMaxTentativeRows, 2, value_heads].
#include <array>
#include <utility>

#include "backend/cuda/ops/delta_net.h"
#include "backend/cuda/runtime/ptx.cuh"
#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr int kMaxConvSize = 8;
constexpr int kMaxHeadSize = 256;
constexpr int kThreads = 128;
constexpr int kRowLanes = 8;  // Threads that share one row of a matrix.
constexpr int kBlockValues = kThreads / kRowLanes;
constexpr int kBatchRows = 8;  // That come to shared memory together.

// Offsets in floats.
struct Layout {
  int channels;
  int inputs;
  int gates;
  int end;

  // An activated row is [q | k | v], and then decay, beta and padding for each value head.
  int activated_width;
};

Layout layout_of(const DeltaNetShape& shape) {
  const int inputs = shape.value_heads * shape.value_size * shape.key_size;
  const int gates = inputs + (shape.conv_size - 1 + kMaxTentativeRows) * shape.channels();
  return {shape.channels(), inputs, gates, gates + kMaxTentativeRows * 2 * shape.value_heads,
          shape.channels() + 4 * shape.value_heads};
}

// A segment's rows are numbered from its first new one, so the replayed ones are negative.
class Sequence {
 public:
  __device__ Sequence(const DeltaNet& op, const Layout& layout, int index)
      : segment(op.segments.data[index]),
        op_(op),
        layout_(layout),
        index_(index),
        state_(reinterpret_cast<float*>(segment.state + op.layer_offset)) {}

  __device__ float* matrices() const { return state_; }

  // Of the state as the op found it.
  __device__ const float* input(int row) const {
    return row >= 0 ? row_of<float>(op_.qkv, segment.first_row + row) : logged_input(row + segment.replay);
  }
  __device__ float gate_input(int row, int which, int head) const {
    if (row < 0) return logged_gates(row + segment.replay)[which * op_.shape.value_heads + head];
    return row_of<float>(which == 0 ? op_.a : op_.b, segment.first_row + row)[head];
  }

  // The history is at negative places.
  __device__ float* logged_input(int place) const {
    return state_ + layout_.inputs + (op_.shape.conv_size - 1 + place) * layout_.channels;
  }
  __device__ float* logged_gates(int place) const { return state_ + layout_.gates + place * 2 * op_.shape.value_heads; }

  // Each segment has room for its replayed rows, behind the op's rows.
  __device__ int64_t activated_offset(int row) const {
    const int place = row >= 0 ? segment.first_row + row : op_.qkv.count + (index_ + 1) * kMaxTentativeRows + row;
    return static_cast<int64_t>(place) * layout_.activated_width;
  }

  const DeltaNetSegment segment;

 private:
  const DeltaNet& op_;
  const Layout& layout_;
  int index_;
  float* state_;
};

__device__ float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }
__device__ float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// A warp for each head of q, k and v. A segment's rows are dealt out over blockIdx.z.
template <int kPerLane, int kTaps>
__global__ void __launch_bounds__(kThreads)
    activate_kernel(const __grid_constant__ DeltaNet op, const __grid_constant__ Layout layout, float* activated) {
  // Blocks that start early crowd onto the SMs that come free first, which only a short run can afford.
  if (op.qkv.count == op.segments.size) release_next_kernel();
  await_inputs();
  const auto [key_heads, value_heads, key_size, value_size, conv_size] = op.shape;
  const int lane = threadIdx.x % kWarpSize;
  const int head = blockIdx.y * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const int value_head = head - 2 * key_heads;
  const Sequence sequence(op, layout, blockIdx.x);
  const int first_row = blockIdx.z - sequence.segment.replay;
  if (value_head >= value_heads || first_row >= sequence.segment.rows) return;
  const int size = value_head < 0 ? key_size : value_size;
  const int first_channel = 2 * key_heads * key_size + value_head * size + lane;

  float taps[kPerLane][kTaps];  // By how far back they reach.
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
      const bool used = i * kWarpSize < size && back < conv_size;
      taps[i][back] = used ? row_of<float>(op.conv_weights, first_channel + i * kWarpSize)[conv_size - 1 - back] : 0;
    }
  }

  for (int row = first_row; row < sequence.segment.rows; row += gridDim.z) {
    float x[kPerLane] = {};
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
      const float* input = sequence.input(row - back) + first_channel;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        x[i] = fmaf(taps[i][back], i * kWarpSize < size && back < conv_size ? input[i * kWarpSize] : 0, x[i]);
      }
    }
    float* to = activated + sequence.activated_offset(row);
    if (value_head >= 0 && lane == 0) {
      const float step = softplus(sequence.gate_input(row, 0, value_head) + row_of<float>(op.dt_bias, 0)[value_head]);
      reinterpret_cast<float4*>(to + layout.channels)[value_head] = {
          expf(-expf(row_of<float>(op.a_log, 0)[value_head]) * step), sigmoid(sequence.gate_input(row, 1, value_head)),
          0, 0};
    }
    float squares = 0;
#pragma unroll
    for (float& value : x) {
      value *= sigmoid(value);
      squares = fmaf(value, value, squares);
    }
    const float weight = head < key_heads ? static_cast<float>(key_size) : 1;
    const float factor = value_head < 0 ? rsqrtf((warp_sum(squares) + 1e-6F) * weight) : 1;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (i * kWarpSize < size) to[first_channel + i * kWarpSize] = x[i] * factor;
    }
  }
}

// Moves the history up to the settled rows and logs the others. A column belongs to one thread, which reads each
// place before it writes it.
__device__ void update_log(const DeltaNet& op, const Layout& layout, const Sequence& sequence) {
  const int settled = sequence.segment.settled;
  const int tentative = min(sequence.segment.rows - settled, kMaxTentativeRows);
  const int history = op.shape.conv_size - 1;
  const int first = blockIdx.y * kThreads + threadIdx.x;
  constexpr int kInFlight = 8;
  for (int channel = first; channel < layout.channels; channel += gridDim.y * kThreads) {
    for (int place = -history; place < tentative; place += kInFlight) {
      float values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        values[i] = place + i < tentative ? sequence.input(settled + place + i)[channel] : 0;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (place + i < tentative) sequence.logged_input(place + i)[channel] = values[i];
      }
    }
  }
  const int heads = op.shape.value_heads;
  for (int i = first; i < tentative * 2 * heads; i += gridDim.y * kThreads) {
    sequence.logged_gates(0)[i] = sequence.gate_input(settled + i / (2 * heads), i / heads % 2, i % heads);
  }
}

// What a block needs of one activated row.
template <int kQuads>
struct RowInputs {
  float4 q[kQuads * kRowLanes];
  float4 k[kQuads * kRowLanes];
  float v[kBlockValues];
  float4 gates;
};

// This lane's part of the matmul of a matrix's row with q or k.
template <int kQuads>
__device__ __forceinline__ float partial_dot(const float4 (&state)[kQuads], const float4* x) {
  float4 sums = {};
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    const float4 y = x[i * kRowLanes];
    sums = {fmaf(state[i].x, y.x, sums.x), fmaf(state[i].y, y.y, sums.y), fmaf(state[i].z, y.z, sums.z),
            fmaf(state[i].w, y.w, sums.w)};
  }
  return (sums.x + sums.y) + (sums.z + sums.w);
}

// Takes one row into the state, and returns this lane's part of the result.
template <int kQuads>
__device__ __forceinline__ float take_row(float4 (&state)[kQuads], const RowInputs<kQuads>& inputs) {
  const float4* keys = inputs.k + threadIdx.x % kRowLanes;
  float recalled = partial_dot(state, keys);
#pragma unroll
  for (int step = kRowLanes / 2; step > 0; step /= 2) recalled += __shfl_xor_sync(kAllLanes, recalled, step);
  const float decay = inputs.gates.x;
  const float change = inputs.gates.y * fmaf(-decay, recalled, inputs.v[threadIdx.x / kRowLanes]);
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    const float4 k = keys[i * kRowLanes];
    state[i] = {fmaf(change, k.x, decay * state[i].x), fmaf(change, k.y, decay * state[i].y),
                fmaf(change, k.z, decay * state[i].z), fmaf(change, k.w, decay * state[i].w)};
  }
  return partial_dot(state, inputs.q + threadIdx.x % kRowLanes);
}

// Adds up each row's parts over the lanes, and leaves row i's sum in lane i.
__device__ __forceinline__ float add_parts(float (&parts)[kBatchRows]) {
  static_assert(kBatchRows == kRowLanes);
#pragma unroll
  for (int step = kRowLanes / 2; step > 0; step /= 2) {
    const bool upper = (threadIdx.x & step) != 0;
#pragma unroll
    for (int i = 0; i < step; ++i) {
      parts[i] =
          (upper ? parts[i + step] : parts[i]) + __shfl_xor_sync(kAllLanes, upper ? parts[i] : parts[i + step], step);
    }
  }
  return parts[0];
}

// The rows of a matrix do not interact, so a block takes kBlockValues of them. A thread holds 4 * kQuads entries.
template <int kQuads>
__global__ void __launch_bounds__(kThreads)
    recur_kernel(const __grid_constant__ DeltaNet op, const __grid_constant__ Layout layout, const float* activated) {
  constexpr int kKeyPieces = kQuads * kRowLanes;
  constexpr int kRowPieces = sizeof(RowInputs<kQuads>) / 16;
  __shared__ RowInputs<kQuads> batches[2][kBatchRows];
  release_next_kernel();
  const Sequence sequence(op, layout, blockIdx.x);
  const auto [state_memory, first_row, rows, replay, settled] = sequence.segment;
  const int first_value = blockIdx.y * kBlockValues;
  const int value = first_value + threadIdx.x / kRowLanes;
  const int part = threadIdx.x % kRowLanes;
  const int head = first_value / op.shape.value_size;
  const int keys = op.shape.key_heads * op.shape.key_size;
  const int first_key = head * op.shape.key_heads / op.shape.value_heads * op.shape.key_size;
  float4* saved = reinterpret_cast<float4*>(sequence.matrices()) + value * kKeyPieces + part;
  if (threadIdx.x < kBlockValues * kQuads)
    prefetch_to_l2(sequence.matrices() + first_value * op.shape.key_size + threadIdx.x * 32);

  // A batch ends where the state is saved. Its rows are copied side by side.
  const auto batch_end = [&](int first) { return min(first + kBatchRows, first < settled ? settled : rows); };
  const auto request = [&](int first, int batch) {
    constexpr int kCopiers = kThreads / kBatchRows;
    const int index = threadIdx.x / kCopiers;
    const float* from = activated + sequence.activated_offset(first + index);
#pragma unroll
    for (int first_piece = 0; first_piece < kRowPieces; first_piece += kCopiers) {
      const int piece = first_piece + threadIdx.x % kCopiers;
      const int column = piece < kKeyPieces       ? first_key + 4 * piece
                         : piece < 2 * kKeyPieces ? keys + first_key + 4 * (piece - kKeyPieces)
                         : piece < kRowPieces - 1 ? 2 * keys + first_value + 4 * (piece - 2 * kKeyPieces)
                                                  : layout.channels + 4 * head;
      if (first + index < rows && piece < kRowPieces)
        copy_async(shared_address(&batches[batch][index]) + piece * 16, from + column);
    }
    commit_copies();
  };

  await_inputs();
  request(-replay, 0);
  float4 state[kQuads];
#pragma unroll
  for (int i = 0; i < kQuads; ++i) state[i] = saved[i * kRowLanes];
  update_log(op, layout, sequence);

  for (int first = -replay, batch = 0; first < rows; first = batch_end(first), batch ^= 1) {
    const int count = batch_end(first) - first;
    await_copies<0>();
    __syncthreads();
    request(first + count, batch ^ 1);
    float parts[kBatchRows] = {};
    // Without branches between them, the rows of a full batch overlap.
    if (count == kBatchRows) {
#pragma unroll
      for (int i = 0; i < kBatchRows; ++i) parts[i] = take_row(state, batches[batch][i]);
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        const float result = take_row(state, batches[batch][i]);
#pragma unroll
        for (int j = 0; j < kBatchRows; ++j) parts[j] = j == i ? result : parts[j];
      }
    }
    const float result = add_parts(parts);
    if (part < count && first + part >= 0) store_element(op.out, first_row + first + part, value, result);
    if (first + count != settled) continue;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) saved[i * kRowLanes] = state[i];
  }
}

template <int... kIndices>
auto recur_kernel_for(int key_size, std::integer_sequence<int, kIndices...>) {
  return std::array{recur_kernel<kIndices + 1>...}[key_size / (4 * kRowLanes) - 1];
}

}  // namespace

size_t delta_net_layer_bytes(const DeltaNetShape& shape) {
  return round_up<size_t>(layout_of(shape).end * sizeof(float), 256);
}

void delta_net(Queue& queue, const DeltaNet& op) {
  if (op.qkv.count == 0 || op.segments.size == 0) return;
  const auto [key_heads, value_heads, key_size, value_size, conv_size] = op.shape;
  const int largest = std::max(key_size, value_size);
  STRETTO_CHECK(key_size % kWarpSize == 0 && value_size % kWarpSize == 0 && largest <= kMaxHeadSize);
  STRETTO_CHECK(conv_size >= 1 && conv_size <= kMaxConvSize);
  const Layout layout = layout_of(op.shape);
  Workspace workspace(queue);
  const size_t places = op.qkv.count + op.segments.size * kMaxTentativeRows;
  auto* activated = workspace.take<float>(places * layout.activated_width);

  // The host does not know the segments' lengths. One may have nearly all rows, and replay as many as it runs.
  constexpr int kMaxRowBlocks = 128;
  const int row_blocks =
      std::min(2 * (op.qkv.count - op.segments.size) + 2, std::max(kMaxRowBlocks / op.segments.size, 16));
  const dim3 grid(op.segments.size, ceil_div(2 * key_heads + value_heads, kThreads / kWarpSize),
                  std::max(row_blocks, 1));
  const auto activate = largest <= 128 && conv_size <= 4 ? activate_kernel<4, 4> : activate_kernel<8, kMaxConvSize>;
  queue.launch("delta_net_activate", activate, grid, kThreads, 0, op, layout, activated);
  queue.launch("delta_net_recur", recur_kernel_for(key_size, std::make_integer_sequence<int, kMaxHeadSize / 32>()),
               dim3(op.segments.size, value_heads * value_size / kBlockValues), kThreads, 0, op, layout, activated);
}

}  // namespace stretto::cuda
