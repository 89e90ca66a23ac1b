// The ops that take each row on its own. Backend describes them.
#pragma once

#include <span>

#include "backend/cpu/matrix.h"
#include "backend/scoring.h"

namespace stretto::cpu {

void embed(Machine& machine, const PackedMatrix& table, DeviceSpan<const Token> tokens, std::span<const Score> scores,
           float scale, Rows out);
void gather(Machine& machine, DeviceSpan<const float* const> from, Rows out);
void scatter(Machine& machine, Rows x, DeviceSpan<float* const> to, int offset);
void rotary_angles(Machine& machine, DeviceSpan<const int32_t> positions, Rows frequencies, float magnitude, Rows out);
void norm(Machine& machine, const Norm& op);
void combine(Machine& machine, const Combine& op);
void gate(Machine& machine, const Gate& op);

}  // namespace stretto::cpu
