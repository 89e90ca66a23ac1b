// How attention is cut into work for thread blocks.
//
// A *query* is one head of one row, numbered row * group + (head within its group) for each KV head. A block takes a
// *tile* of consecutive queries through the keys, a *step* at a time. Steps make up *chunks*; both are fixed by
// absolute position, and they alone decide a query's arithmetic. Either one block runs all of a tile's chunks and folds
// them itself, or the tile is *split*: each chunk leaves a *partial* result, and a later kernel folds those.
//
// In a page, a layer is [kv_heads][K, V][kPageSlots][padded head size] of BF16.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "backend/attention.h"
#include "backend/cuda/queue.h"

namespace stretto {
namespace cuda {

struct AttentionTiling {
  int size;         // Of a head, padded with zeros.
  int slices;       // Warps that share 16 queries, each with its part of the head, so that the sums fit in registers.
  int query_warps;  // Runs of 16 queries in a tile.
  int step_keys;
  int stages;  // Steps of K or of V that shared memory holds.

  constexpr int tile_queries() const { return 16 * query_warps; }
};

inline constexpr AttentionTiling kAttentionTilings[] = {
    {64, 1, 4, 64, 5}, {96, 1, 4, 64, 5}, {128, 1, 4, 64, 5}, {256, 2, 2, 32, 5}, {512, 4, 2, 32, 2},
};

// Where the chunk that holds `key` ends. Chunks grow with the root of the position: short contexts need many of them to
// fill the GPU, and long ones would spend their bandwidth on partials.
constexpr int chunk_end(int key) {
  const int octave = std::bit_width(static_cast<unsigned>(key));
  return (key | ((1 << std::max(7, (octave + 5) / 2)) - 1)) + 1;
}

// The work of one block for each KV head.
struct alignas(16) AttentionItem {
  int32_t first_query = 0;
  int32_t queries = 0;  // 0 pads the list.
  int32_t lo = 0;       // Every key in [lo, hi) is seen by one of the queries.
  int32_t hi = 0;
  int32_t page_base = 0;       // The sequence's page i is AttentionPlan::pages[page_base + i].
  int32_t first_partial = -1;  // Of the first query, if the tile is split.
};

struct alignas(16) SplitQuery {
  int32_t query = 0;
  int32_t chunks = 0;  // 0 pads the list.
  int32_t first_partial = 0;
  int32_t stride = 0;  // In partials, from chunk to chunk.
};

// A partial is a padded head of sums, then the largest logit and the total weight, padded to a memory sector.
constexpr int partial_floats(int size) { return size + 8; }

// Writes `queries`, [rows, heads, padded size] of BF16 scaled to give logits in base 2, and the rows' keys and values.
void prepare_heads(Queue& queue, const Attention& op, uint16_t* queries);

}  // namespace cuda

// Its pointers are to staged memory. Lists are padded to a power of two, so that grids seldom change.
class AttentionPlan {
 public:
  AttentionShape shape;
  int tiling = 0;  // In kAttentionTilings.
  int row_count = 0;
  int item_count = 0;
  int split_count = 0;
  int partial_count = 0;  // For each KV head.
  const KeyRow* rows = nullptr;
  std::byte* const* slots = nullptr;  // Each row's K in layer 0 and KV head 0, or null.
  const std::byte* const* pages = nullptr;
  const cuda::AttentionItem* items = nullptr;
  const cuda::SplitQuery* splits = nullptr;
};

}  // namespace stretto
