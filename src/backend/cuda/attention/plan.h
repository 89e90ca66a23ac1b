// How attention is cut into work for thread blocks.
//
// A *query* is one head of one row, numbered row * group + (head within its group) for each KV head. A block takes a
// *tile* of consecutive queries through the keys, a *step* at a time. Steps make up *chunks*; both are fixed by
// absolute position, and they alone decide a query's arithmetic. Either one block runs all of a tile's chunks and folds
// them itself, or the tile is *split*: its first chunks together leave one *partial* result, each later chunk leaves
// another, and a later kernel folds those.
//
// The nodes of a draft tree share their tile up to the chunk that holds the tree's base. From there a few paths
// make an item of their own, a *tail*. It takes each step that reaches past the base once for each path, in a *turn*
// that gathers the path's keys to where they would lie in a chain and hides the step from the other paths' queries.
//
// When a few requests decode one row each, launches cost more than the work, so a *fused* plan has only one. Each block
// prepares its own queries, the block whose keys include the new one stores that first, and a tile's last block folds
// the partials as they arrive.
//
// On Hopper a tile may be twice as large, and go to a *cluster* of two blocks. Each copies half of the keys to both.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "backend/attention.h"
#include "backend/cuda/attention/plane.h"
#include "backend/cuda/runtime/queue.h"

namespace stretto {
namespace cuda {

enum class AttentionKernel : uint8_t {
  kSm80,        // mma.sync.
  kSm90Narrow,  // wgmma in one warpgroup, while another copies. Two blocks can share an SM.
  kSm90Wide,    // wgmma in two warpgroups that share the keys, while a third copies them.
  kSm90Halves,  // Two wide blocks in a cluster take half of the head each, and add up their logits.
};

struct AttentionTiling {
  int size;  // Of a head, padded with zeros.
  AttentionKernel kernel;
  int tile_queries;
  int step_keys;
  int stages;  // Steps of K or of V that shared memory holds at least; even.

  constexpr bool is_wide() const {
    return kernel == AttentionKernel::kSm90Wide || kernel == AttentionKernel::kSm90Halves;
  }

  // A warp's sums for 16 queries fit in its registers only for a *slice* of the head. kSm90Narrow gives the slices to
  // different blocks, which all compute the logits. Elsewhere each slice's warps compute a part of them.
  constexpr int slice_size() const { return std::min(size, is_wide() ? 256 : 128); }
  constexpr int slices() const { return size / slice_size(); }
  constexpr int blocks_per_head() const {
    return kernel == AttentionKernel::kSm90Narrow || kernel == AttentionKernel::kSm90Halves ? slices() : 1;
  }

  // Such a slice leaves no registers for the sums of earlier chunks, which change only once a chunk.
  constexpr bool folds_in_memory() const { return slice_size() > 128; }
};

// A shape takes the first that is large enough and that the device can run. Where Hopper has two for one size they give
// the same bits, and a pass with many queries takes the second.
inline constexpr AttentionTiling kAttentionTilings[] = {
    {64, AttentionKernel::kSm90Narrow, 64, 64, 4},   {64, AttentionKernel::kSm80, 64, 64, 4},
    {128, AttentionKernel::kSm90Narrow, 64, 64, 4},  {128, AttentionKernel::kSm90Wide, 128, 64, 8},
    {128, AttentionKernel::kSm80, 64, 64, 4},        {256, AttentionKernel::kSm90Narrow, 64, 64, 4},
    {256, AttentionKernel::kSm90Wide, 128, 64, 4},   {256, AttentionKernel::kSm80, 32, 32, 4},
    {512, AttentionKernel::kSm90Halves, 128, 64, 4}, {512, AttentionKernel::kSm80, 32, 32, 2},
};

PlaneLayout plane_layout(const Device& device, const AttentionShape& shape);

struct KvSlot {
  std::byte* page = nullptr;
  int64_t index = 0;  // Within the page.
};

// The size of the chunk that holds `key`, which starts on a multiple of it. Chunks grow with the root of the position:
// short contexts need many of them to fill the GPU, and long ones would spend their bandwidth on partials.
constexpr int chunk_keys(int key) {
  const int octave = std::bit_width(static_cast<unsigned>(key));
  return 1 << std::max(7, octave / 2 + 3);
}

enum class Outcome : uint8_t { kResults, kOnePartial, kPartialPerChunk };

inline constexpr int kMaxTailPaths = 4;
inline constexpr int kMaxFusedGroup = 8;

// The work of one block, for each KV head: some or all chunks of a tile.
struct alignas(16) AttentionItem {
  int32_t first_query = 0;
  int32_t queries = 0;  // 0 pads the list.
  int32_t lo = 0;       // Every key in [lo, hi) is seen by one of the queries.
  int32_t hi = 0;
  int32_t page_base = 0;  // The sequence's page i is AttentionPlan::pages[page_base + i].
  Outcome outcome = Outcome::kResults;
  uint8_t chunk_shift = 0;  // Its chunks are the usual ones, stretched by this power of two.
  int32_t first_partial = 0;
  int32_t partial_stride = 0;  // From query to query; one query's partials follow one another.
  int32_t path_base = 0;
  int32_t path_count = 0;                 // 0 if every key lies in its own slot.
  uint8_t path_ends[kMaxTailPaths] = {};  // Each path has the item's queries up to here.
  int32_t folds_from = -1;                // In a fused plan, the tile's first partial if this item is to fold them.
  uint64_t paths[kMaxTailPaths] = {};     // As in KvRow.

  constexpr int chunk_size(int key) const { return chunk_keys(key >> chunk_shift) << chunk_shift; }
  constexpr int chunk_start(int key) const { return key & -chunk_size(key); }
  constexpr int chunk_end(int key) const { return chunk_start(key) + chunk_size(key); }

  constexpr int count_chunks(int from, int to) const {
    int chunks = 0;
    for (int key = from; key < to; key = chunk_end(key)) ++chunks;
    return chunks;
  }

  // The keys before this lie in their own slots.
  constexpr int in_place_end() const { return path_count > 0 && path_base < hi ? path_base : hi; }

  constexpr int turns(int step_end) const { return path_count > 1 && step_end > path_base ? path_count : 1; }
};

struct alignas(16) SplitQuery {
  int32_t query = 0;
  int32_t first_partial = 0;
  int32_t partials = 0;  // 0 pads the list.
};

// A partial is a padded head of sums, then the largest logit and the total weight, padded to a memory sector.
constexpr int partial_floats(int size) { return size + 8; }

// Writes `queries`, [kv_heads, queries, padded size] of BF16 scaled to give logits in base 2, and the rows' keys and
// values.
void prepare_heads(Queue& queue, const Attention& op, uint16_t* queries);

}  // namespace cuda

// Its pointers are to staged memory. Lists are padded to a power of two, so that grids seldom change.
class AttentionPlan {
 public:
  AttentionShape shape;
  int tiling = 0;  // In kAttentionTilings.
  int cluster_blocks = 1;
  int least_shared_bytes = 0;  // For a block, so that it has its SM to itself.
  bool fused = false;
  int row_count = 0;
  int item_count = 0;
  int split_count = 0;
  int partial_count = 0;  // For each KV head.
  const KvRow* rows = nullptr;
  const cuda::KvSlot* slots = nullptr;  // Where each row writes; its page is null if it does not.
  const std::byte* const* pages = nullptr;
  const cuda::AttentionItem* items = nullptr;
  const cuda::SplitQuery* splits = nullptr;
};

}  // namespace stretto
