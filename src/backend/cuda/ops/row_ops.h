// The row-wise ops of backend.h.
#pragma once

#include "backend/cuda/runtime/queue.h"
#include "backend/ops.h"

namespace stretto::cuda {

void embed(Queue& queue, const Matrix& table, DeviceSpan<const Token> tokens, float scale, Rows out);
void gather(Queue& queue, DeviceSpan<const float* const> from, Rows out);
void scatter(Queue& queue, Rows x, DeviceSpan<float* const> to, int offset);
void rotary_angles(Queue& queue, DeviceSpan<const int32_t> positions, Rows frequencies, float magnitude, Rows out);
void norm(Queue& queue, const Norm& op);
void combine(Queue& queue, const Combine& op);
void gate(Queue& queue, const Gate& op);

}  // namespace stretto::cuda
