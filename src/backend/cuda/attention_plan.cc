#include "backend/cuda/attention_plan.h"

#include <functional>
#include <new>
#include <vector>

#include "backend/cuda/attention.h"
#include "base/error.h"

namespace stretto::cuda {
namespace {

// Tiles that would need more run unsplit. 32 rows of an 8B model stay below it up to a million keys.
constexpr size_t kMaxPartialBytes = size_t{256} << 20;

// What the launch that folds costs, in steps.
constexpr int kFoldSteps = 3;

// A multiprocessor runs two blocks. Items fall a little short of half its work, since they end with a whole chunk.
constexpr double kItemShare = 0.475;

int choose_tiling(const AttentionShape& shape, bool hopper) {
  const auto* tiling = std::ranges::find_if(kAttentionTilings, [&](const AttentionTiling& candidate) {
    return candidate.size >= shape.head_size && (hopper || !candidate.wgmma);
  });
  STRETTO_CHECK(tiling != std::end(kAttentionTilings));
  return static_cast<int>(tiling - kAttentionTilings);
}

size_t slot_bytes(const AttentionTiling& tiling) { return tiling.size * sizeof(uint16_t); }

class Planner {
 public:
  Planner(const AttentionShape& shape, bool hopper)
      : plan_{.shape = shape, .tiling = choose_tiling(shape, hopper)}, tiling_(kAttentionTilings[plan_.tiling]) {}

  void add_segment(std::span<std::byte* const> pages, std::span<const KeyRow> rows) {
    const size_t first_tile = tiles_.size();
    for (const KeyRow& row : rows) {
      STRETTO_CHECK(row.slot < std::ssize(pages) * kPageSlots);
      std::byte* page = row.slot < 0 ? nullptr : pages[row.slot / kPageSlots];
      slots_.push_back(page == nullptr ? nullptr : page + row.slot % kPageSlots * slot_bytes(tiling_));
      if (row.lo < row.hi) add_queries(row, first_tile);
      ++plan_.row_count;
    }
    add_pages(pages, std::span(tiles_).subspan(first_tile));
  }

  // A tile is split when one block would take much longer over it than the GPU needs for everything. The fuller the
  // tile, the more its partials cost.
  void assign_blocks(int multiprocessors) {
    double fair_steps = 0;
    for (const AttentionItem& tile : tiles_) fair_steps += steps(tile);
    fair_steps *= static_cast<double>(plan_.shape.kv_heads * tiling_.blocks_per_head()) / multiprocessors;
    for (const AttentionItem& tile : tiles_) {
      const double slack = 1.25 + static_cast<double>(tile.queries) / tiling_.tile_queries;
      if (steps(tile) <= slack * fair_steps + kFoldSteps || !split(tile, kItemShare * fair_steps))
        items_.push_back(tile);
    }
    std::ranges::stable_sort(items_, std::greater(), [&](const AttentionItem& item) { return steps(item); });
  }

  AttentionPlan stage(Queue& queue, std::span<const KeyRow> rows) {
    plan_.item_count = pad(items_);
    plan_.split_count = pad(splits_);
    plan_.rows = queue.stage(rows);
    plan_.slots = queue.stage<std::byte*>(slots_);
    plan_.pages = queue.stage<const std::byte*>(pages_);
    plan_.items = queue.stage<AttentionItem>(items_);
    plan_.splits = queue.stage<SplitQuery>(splits_);
    return plan_;
  }

 private:
  template <class T>
  static int pad(std::vector<T>& list) {
    if (!list.empty()) list.resize(std::bit_ceil(list.size()));
    return static_cast<int>(list.size());
  }

  int steps(const AttentionItem& item) const {
    return ceil_div(item.hi, tiling_.step_keys) - item.lo / tiling_.step_keys;
  }

  // A row joins a tile only if that leaves no gap in the tile's keys, since a slot that nobody sees may hold NaN.
  void add_queries(const KeyRow& row, size_t first_tile) {
    const int group = plan_.shape.heads / plan_.shape.kv_heads;
    const int end = (plan_.row_count + 1) * group;
    for (int query = end - group; query < end;) {
      const auto takes = [&](const AttentionItem& tile) {
        return tile.queries < tiling_.tile_queries && tile.first_query + tile.queries == query && row.lo <= tile.hi &&
               tile.lo <= row.hi;
      };
      if (tiles_.size() == first_tile || !takes(tiles_.back())) tiles_.push_back({query, 0, row.lo, row.hi});
      AttentionItem& tile = tiles_.back();
      const int taken = std::min(end - query, tiling_.tile_queries - tile.queries);
      tile.queries += taken;
      tile.lo = std::min(tile.lo, row.lo);
      tile.hi = std::max(tile.hi, row.hi);
      query += taken;
    }
  }

  // Lists the pages of every step that the tiles take, even where a step reaches past the sequence.
  void add_pages(std::span<std::byte* const> pages, std::span<AttentionItem> tiles) {
    if (tiles.empty()) return;
    const int lo = std::ranges::min(tiles, {}, &AttentionItem::lo).lo;
    const int hi = std::ranges::max(tiles, {}, &AttentionItem::hi).hi;
    const int first = lo / tiling_.step_keys * tiling_.step_keys / kPageSlots;
    const int end = round_up(hi, tiling_.step_keys) / kPageSlots;
    for (AttentionItem& tile : tiles) tile.page_base = static_cast<int>(pages_.size()) - first;
    for (int page = first; page < end; ++page) pages_.push_back(page < std::ssize(pages) ? pages[page] : nullptr);
  }

  // Starting a block costs about a step, so each takes chunks until it has `least_steps`.
  bool split(const AttentionItem& tile, double least_steps) {
    int chunks = 0;
    for (int key = tile.lo; key < tile.hi; key = chunk_end(key)) ++chunks;
    const size_t partials = plan_.partial_count + static_cast<size_t>(chunks) * tile.queries;
    const size_t bytes = partials * plan_.shape.kv_heads * partial_floats(tiling_.size) * sizeof(float);
    if (chunks == 1 || bytes > kMaxPartialBytes) return false;

    for (int i = 0; i < tile.queries; ++i) {
      splits_.push_back({tile.first_query + i, chunks, plan_.partial_count + i, tile.queries});
    }
    for (int key = tile.lo; key < tile.hi; key = items_.back().hi) {
      AttentionItem item{tile.first_query, tile.queries, key, key, tile.page_base, plan_.partial_count};
      do {
        item.hi = std::min(chunk_end(item.hi), tile.hi);
        plan_.partial_count += tile.queries;
      } while (item.hi < tile.hi && steps(item) < least_steps);
      items_.push_back(item);
    }
    return true;
  }

  AttentionPlan plan_;
  AttentionTiling tiling_;
  std::vector<std::byte*> slots_;
  std::vector<const std::byte*> pages_;
  std::vector<AttentionItem> tiles_;
  std::vector<AttentionItem> items_;
  std::vector<SplitQuery> splits_;
};

}  // namespace

size_t page_layer_bytes(const AttentionShape& shape) {
  return slot_bytes(kAttentionTilings[choose_tiling(shape, false)]) * kPageSlots * 2 * shape.kv_heads;
}

const AttentionPlan* plan_attention(Queue& queue, const AttentionShape& shape, std::span<const KeySegment> segments,
                                    std::span<const KeyRow> rows) {
  Planner planner(shape, queue.device().hopper);
  size_t first_row = 0;
  for (const KeySegment& segment : segments) {
    STRETTO_CHECK(first_row + segment.rows <= rows.size());
    planner.add_segment(segment.pages, rows.subspan(first_row, segment.rows));
    first_row += segment.rows;
  }
  planner.assign_blocks(queue.device().multiprocessors);
  const AttentionPlan plan = planner.stage(queue, rows);
  return new (queue.stage_block(sizeof(AttentionPlan)).host) AttentionPlan(plan);
}

}  // namespace stretto::cuda
