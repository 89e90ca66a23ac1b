#include "backend/cpu/delta_net.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace stretto::cpu {
namespace {

constexpr int kMaxTaps = 8;
constexpr int kMaxSize = 256;  // Of a key or a value.
constexpr float kLengthEpsilon = 1e-6F;

// One layer of a sequence's state, in floats: a matrix for each value head, the last conv_size - 1 rows of qkv with
// the oldest first, and the log. A logged row is qkv and then each head's a and b.
struct StateLayout {
  DeltaNetShape shape;

  int matrix_size() const { return shape.key_size * shape.value_size; }
  int row_size() const { return round_up(shape.channels() + 2 * shape.value_heads, 16); }
  int history() const { return shape.value_heads * matrix_size(); }
  int log() const { return history() + (shape.conv_size - 1) * shape.channels(); }
  int size() const { return log() + kMaxTentativeRows * row_size(); }
};

// The steps of a segment are its replayed rows and then its new ones.
class SegmentRun {
 public:
  SegmentRun(const Kernels& kernels, const DeltaNet& op, const DeltaNetSegment& segment, float* prepared)
      : kernels_(kernels),
        op_(op),
        shape_(op.shape),
        layout_{op.shape},
        segment_(segment),
        state_(reinterpret_cast<float*>(segment.state + op.layer_offset)),
        prepared_(prepared) {}

  // Heads are numbered through q, k and v. Each reads its own part of the log before it writes it again.
  void prepare_head(int head) const {
    const int value_head = head - 2 * shape_.key_heads;
    if (value_head >= 0) {
      convolve(value_channel(value_head), shape_.value_size);
      prepare_gates(value_head);
      return;
    }
    const int size = shape_.key_size;
    convolve(head * size, size);
    // An RMS norm leaves a length of sqrt(size).
    const auto count = static_cast<float>(size);
    const float scale = head < shape_.key_heads ? 1 / count : 1 / std::sqrt(count);
    for (int step = 0; step < steps(); ++step) {
      float* x = prepared(step) + head * size;
      kernels_.norm(x, size, nullptr, kLengthEpsilon / count, nullptr, scale, x);
    }
  }

  void recur(int head, Scratch& scratch) const {
    const int key_head = head * shape_.key_heads / shape_.value_heads;
    float* saved = state_ + head * layout_.matrix_size();
    auto* tentative = scratch.reserve<float>(layout_.matrix_size());
    float unused[kMaxSize];
    DeltaStep work{.key_size = shape_.key_size, .value_size = shape_.value_size, .state = saved};
    for (int step = 0; step < steps(); ++step) {
      const float* row = prepared(step);
      work.q = row + key_head * shape_.key_size;
      work.k = work.q + shape_.key_heads * shape_.key_size;
      work.v = row + value_channel(head);
      work.decay = row[shape_.channels() + 2 * head];
      work.beta = row[shape_.channels() + 2 * head + 1];
      work.next_state = step < kept_steps() ? saved : tentative;
      work.out = step < segment_.replay ? unused : new_row(op_.out, step) + head * shape_.value_size;
      kernels_.delta_step(work);
      work.state = work.next_state;
    }
  }

 private:
  int steps() const { return segment_.replay + segment_.rows; }
  int kept_steps() const { return segment_.replay + segment_.settled; }
  int value_channel(int head) const { return 2 * shape_.key_heads * shape_.key_size + head * shape_.value_size; }
  float* prepared(int step) const { return prepared_ + static_cast<size_t>(step) * layout_.row_size(); }
  float* logged(int index) const { return state_ + layout_.log() + index * layout_.row_size(); }
  float* new_row(const Rows& rows, int step) const { return row_of(rows, segment_.first_row + step - segment_.replay); }

  // Negative steps are the history.
  float* qkv(int step) const {
    if (step < 0) return state_ + layout_.history() + (shape_.conv_size - 1 + step) * shape_.channels();
    return step < segment_.replay ? logged(step) : new_row(op_.qkv, step);
  }

  void convolve(int first, int size) const {
    const int taps = shape_.conv_size;
    float weights[kMaxTaps * kMaxSize];
    for (int i = 0; i < size; ++i) {
      for (int tap = 0; tap < taps; ++tap) weights[tap * size + i] = row_of(op_.conv_weights, first + i)[tap];
    }
    for (int step = 0; step < steps(); ++step) {
      const float* inputs[kMaxTaps];
      for (int tap = 0; tap < taps; ++tap) inputs[tap] = qkv(step - taps + 1 + tap) + first;
      kernels_.convolve(inputs, weights, taps, size, prepared(step) + first);
    }
    for (int step = 1 - taps; step < 0 && kept_steps() > 0; ++step) {
      std::copy_n(qkv(kept_steps() + step) + first, size, qkv(step) + first);
    }
    for (int step = kept_steps(); step < steps(); ++step) {
      std::copy_n(qkv(step) + first, size, logged(step - kept_steps()) + first);
    }
  }

  void prepare_gates(int head) const {
    const int column = shape_.channels() + 2 * head;
    const float rate = std::exp(row_of(op_.a_log, 0)[head]);
    for (int step = 0; step < steps(); ++step) {
      const bool replayed = step < segment_.replay;
      const float a = replayed ? logged(step)[column] : new_row(op_.a, step)[head];
      const float b = replayed ? logged(step)[column + 1] : new_row(op_.b, step)[head];
      const float x = a + row_of(op_.dt_bias, 0)[head];
      const float softplus = std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x)));
      prepared(step)[column] = std::exp(-rate * softplus);
      prepared(step)[column + 1] = 1 / (1 + std::exp(-b));
      if (step >= kept_steps()) {
        logged(step - kept_steps())[column] = a;
        logged(step - kept_steps())[column + 1] = b;
      }
    }
  }

  const Kernels& kernels_;
  const DeltaNet& op_;
  const DeltaNetShape& shape_;
  StateLayout layout_;
  const DeltaNetSegment& segment_;
  float* state_;
  float* prepared_;  // For each step, [q | k | v] and then each head's decay and beta.
};

}  // namespace

size_t delta_net_layer_bytes(const DeltaNetShape& shape) {
  return round_up(sizeof(float) * StateLayout{shape}.size(), kAlignment);
}

void delta_net(Machine& machine, const DeltaNet& op, Scratch& shared) {
  const DeltaNetShape& shape = op.shape;
  STRETTO_CHECK(shape.conv_size <= kMaxTaps && std::max(shape.key_size, shape.value_size) <= kMaxSize);
  STRETTO_CHECK(shape.key_size % 32 == 0 && shape.value_size % 32 == 0);
  const StateLayout layout{shape};
  for (const DeltaNetSegment& segment : std::span(op.segments.data, op.segments.size)) {
    STRETTO_CHECK(std::max(segment.replay, segment.rows - segment.settled) <= kMaxTentativeRows);
    const int64_t steps = segment.replay + segment.rows;
    const SegmentRun run(machine.kernels, op, segment, shared.reserve<float>(steps * layout.row_size()));
    machine.pool.run(2 * shape.key_heads + shape.value_heads, steps * shape.channels() * shape.conv_size,
                     [&](int head, int) { run.prepare_head(head); });
    machine.pool.run(shape.value_heads, steps * layout.history(),
                     [&](int head, int thread) { run.recur(head, machine.thread_scratch[thread]); });
  }
}

}  // namespace stretto::cpu
