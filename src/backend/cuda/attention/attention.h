// Attention on tensor cores, in three launches: prepare the heads, attend, and fold the chunks that ran apart.
#pragma once

#include <cstddef>
#include <span>

#include "backend/attention.h"
#include "backend/cuda/runtime/queue.h"

namespace stretto::cuda {

size_t page_layer_bytes(const Device& device, const AttentionShape& shape);

const AttentionPlan* plan_attention(Queue& queue, const AttentionShape& shape, std::span<const KvSegment> segments,
                                    std::span<const KvRow> rows);

void attention(Queue& queue, const Attention& op);

void move_kv(Queue& queue, const MoveKv& op);

}  // namespace stretto::cuda
