// Attention over the paged KV cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/rows.h"

namespace stretto {

// Slots per page. A page holds that many keys and values for each layer of a group, one layer after another; within a
// layer the layout is the back end's. A page may hold anything, NaN included, in slots that no row can see.
inline constexpr int kPageSlots = 32;

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;   // Divides `heads`; query head h reads KV head h / (heads / kv_heads).
  int head_size = 0;  // A multiple of 8, at most 512.
};

// Where one row writes and what it sees.
struct KvRow {
  int32_t slot = -1;  // -1 writes nothing.
  int32_t lo = 0;     // The row sees keys [lo, hi), which is never empty when there are queries.
  int32_t hi = 0;

  // For a node of a draft tree, whose path does not lie in consecutive slots. With n bits set and base = hi - n, key
  // base + j is in slot base + (the index of the j-th set bit). All rows of a segment that have a path share one base,
  // and `lo` may be above it. The result has the bits that it would have with the keys in their own slots.
  uint64_t path = 0;
};

struct SlotMove {
  int32_t from = 0;
  int32_t to = 0;  // At most `from`.
};

// Moves keys and values within one sequence, in every layer of its pages, one move after another.
struct MoveKv {
  AttentionShape shape;
  int layers = 0;
  std::span<std::byte* const> pages;  // Host memory, as are the moves.
  std::span<const SlotMove> moves;    // At most 64.
};

// Consecutive rows of one sequence.
struct KvSegment {
  int rows = 0;
  std::span<std::byte* const> pages;  // Page i holds slots from i * kPageSlots. Null where no row looks.

  // A denoiser's canvas runs many rows at a time, and is never decoded row by row. A back end may therefore sum its
  // keys in another order than those of other segments.
  bool is_canvas = false;
};

// A back end's work list for the layers of one pass that share rows, pages and shape. It lives until `wait`.
class AttentionPlan;

// Rotary embedding. `angles` has (cos, sin) for each pair. The head is cut into runs of `span` dimensions, and pair j
// of a run is (j, j + span / 2). Pairs are numbered run after run, and dimensions past the last pair stay as they are.
struct Rotation {
  Rows angles;  // [rows, 2 * pairs].
  int span = 0;
};

// Normalizes and rotates q and k per head, stores every row's k and v in its slot, and only then attends.
//
// A row's result depends on nothing but its query and the keys it sees: keys are taken in chunks fixed by absolute
// position, each chunk is finished on its own, and the chunks are folded in order.
struct Attention {
  const AttentionPlan* plan = nullptr;
  size_t layer_offset = 0;  // Of this layer within a page, in bytes.

  Rows q;  // [rows, heads * head_size]. Absent when only keys and values are wanted.
  Rows k;  // [rows, kv_heads * head_size]. Absent, with `v`, when the layer reads another layer's cache.
  Rows v;  // May be the same rows as `k`. None of the three is changed.

  Rows q_norm;               // [1, head_size]; optional RMS norm, before the rotation.
  Rows k_norm;               // Likewise.
  bool normalize_v = false;  // An RMS norm without weights.
  float epsilon = 0;
  Rotation rotation;

  float scale = 1;                     // On q . k.
  DeviceSpan<const float> row_scales;  // Optional; a further factor for each row's query.
  Rows out;                            // Operand, [rows, heads * head_size].
};

}  // namespace stretto
