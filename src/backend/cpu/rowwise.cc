#include "backend/cpu/rowwise.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace stretto::cpu {
namespace {

constexpr int kScalarCost = 16;  // Of a number that is not handled in a vector, relative to one that is.

template <class Body>
void for_each_row(Machine& machine, const Rows& rows, int cost, const Body& body) {
  STRETTO_CHECK(rows.element == Element::kF32);
  machine.pool.run(rows.count, int64_t{rows.count} * rows.width * cost, [&](int row, int) { body(row); });
}

}  // namespace

void embed(Machine& machine, const PackedMatrix& table, DeviceSpan<const Token> tokens, std::span<const Score> scores,
           float scale, Rows out) {
  STRETTO_CHECK(out.width == table.inputs());
  for_each_row(machine, out, kScalarCost, [&](int row) {
    Token token = tokens.data[row];
    if (is_picked_token(token)) {
      STRETTO_CHECK(picked_index(token) < std::ssize(scores));
      token = scores[picked_index(token)].token;
    }
    if (token == kNoToken) return;
    table.read_row(machine.kernels, token, row_of(out, row));
    machine.kernels.combine(row_of(out, row), scale, nullptr, 0, out.width, row_of(out, row));
  });
}

void gather(Machine& machine, DeviceSpan<const float* const> from, Rows out) {
  for_each_row(machine, out, 1, [&](int row) {
    if (from.data[row] != nullptr) std::copy_n(from.data[row], out.width, row_of(out, row));
  });
}

void scatter(Machine& machine, Rows x, DeviceSpan<float* const> to, int offset) {
  for_each_row(machine, x, 1, [&](int row) {
    if (to.data[row] != nullptr) std::copy_n(row_of(x, row), x.width, to.data[row] + offset);
  });
}

void rotary_angles(Machine& machine, DeviceSpan<const int32_t> positions, Rows frequencies, float magnitude, Rows out) {
  for_each_row(machine, out, kScalarCost, [&](int row) {
    float* angles = row_of(out, row);
    for (int pair = 0; pair < frequencies.width; ++pair) {
      const float angle = static_cast<float>(positions.data[row]) * row_of(frequencies, 0)[pair];
      angles[2 * pair] = magnitude * std::cos(angle);
      angles[2 * pair + 1] = magnitude * std::sin(angle);
    }
  });
}

void norm(Machine& machine, const Norm& op) {
  const int group = op.group > 0 ? op.group : op.x.width;
  for_each_row(machine, op.out, 1, [&](int row) {
    for (int first = 0; first < op.x.width; first += group) {
      machine.kernels.norm(row_of(op.x, row) + first, group, optional_row(op.weight, 0), op.epsilon,
                           op.residual ? row_of(op.residual, row) + first : nullptr, op.scale,
                           row_of(op.out, row) + first);
    }
  });
}

void combine(Machine& machine, const Combine& op) {
  for_each_row(machine, op.out, 1, [&](int row) {
    float* out = row_of(op.out, row);
    machine.kernels.combine(row_of(op.a, row), op.a_scale, optional_row(op.b, row), op.b_scale, op.out.width, out);
    if (op.low == -INFINITY && op.high == INFINITY) return;
    for (float& value : std::span(out, op.out.width)) value = std::min(std::max(value, op.low), op.high);
  });
}

void gate(Machine& machine, const Gate& op) {
  const Kernels& kernels = machine.kernels;
  for_each_row(machine, op.out, 2, [&](int row) {
    if (op.gate.width == 1) {
      float factor = 1;
      kernels.gate(&factor, row_of(op.gate, row), op.activation, 1, &factor);
      kernels.combine(row_of(op.x, row), factor, nullptr, 0, op.out.width, row_of(op.out, row));
    } else {
      kernels.gate(row_of(op.x, row), row_of(op.gate, row), op.activation, op.out.width, row_of(op.out, row));
    }
  });
}

}  // namespace stretto::cpu
