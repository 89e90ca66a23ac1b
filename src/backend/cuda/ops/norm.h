// What other ops know of the norm's launches.
#pragma once

#include <optional>

#include "backend/cuda/runtime/queue.h"
#include "backend/ops.h"

namespace stretto::cuda {

// A thread of the norm takes this many runs of four columns at a time, so that their loads are in flight together.
inline constexpr int kNormQuads = 2;
inline constexpr int kMaxNormThreads = 512;

constexpr int norm_threads(int size) {
  const int threads = round_up(ceil_div(size, 4 * kNormQuads), 32);
  return threads < kMaxNormThreads ? threads : kMaxNormThreads;  // std::min would need the constant's address.
}

inline bool holds_aligned_quads(const Rows& rows) {
  return reinterpret_cast<uintptr_t>(rows.data) % (4 * element_bytes(rows.element)) == 0 && rows.stride % 4 == 0;
}

// Removes the last launch if that is a lone norm that gives a matmul its `x`, has no residual, and has whole rows that
// one round of its threads covers. The caller must then do the norm. It may do so in each of its blocks, and may read
// the norm's weight before `await_inputs`, as any other weights.
std::optional<Norm> take_last_norm(Queue& queue, const Rows& x, const Rows& matmul_out);

}  // namespace stretto::cuda
