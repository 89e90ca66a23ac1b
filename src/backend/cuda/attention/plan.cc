#include "backend/cuda/attention/plan.h"

#include <cmath>
#include <functional>
#include <limits>
#include <new>
#include <utility>
#include <vector>

#include "backend/cuda/attention/attention.h"
#include "base/error.h"

namespace stretto::cuda {
namespace {

// Tiles that would need more run unsplit. 32 rows of an 8B model stay below it up to a million keys.
constexpr size_t kMaxPartialBytes = size_t{256} << 20;

// What the launch that folds costs, in steps.
constexpr int kFoldSteps = 3;

// The items of a split tile, as shares of an SM's fair part of the work. Starting a block costs about a step, which
// rules out tiny ones. They aim a little short, since they end with a whole chunk.
struct ItemShares {
  double first = 0;
  double later = 0;
};
constexpr ItemShares kTwoBlockShares{0.475, 0.475};

// With one block on an SM, the first item takes all that it can, because its chunks leave only one partial. The later
// ones are short, and fill the other SMs evenly.
constexpr ItemShares kOneBlockShares{0.95, 0.24};

// How a tile is split: into `even_items` of about one length, or if that is 0, into items of at least these steps.
struct Cuts {
  double first_steps = 0;
  double later_steps = 0;
  int even_items = 0;
};

// A tile's `path_base` until its segment has had a row with a path.
constexpr int kNoTree = -1;
constexpr int kMaxPathSlots = std::numeric_limits<decltype(KvRow::path)>::digits;

int first_tiling(const AttentionShape& shape, bool hopper) {
  const auto* tiling = std::ranges::find_if(kAttentionTilings, [&](const AttentionTiling& candidate) {
    return candidate.size >= shape.head_size && (hopper || candidate.kernel == AttentionKernel::kSm80);
  });
  STRETTO_CHECK(tiling != std::end(kAttentionTilings));
  return static_cast<int>(tiling - kAttentionTilings);
}

// About how many steps the tiles of one KV head take in all.
double estimate_steps(const AttentionTiling& tiling, int group, std::span<const KvSegment> segments,
                      std::span<const KvRow> rows, int cluster_blocks = 1) {
  double steps = 0;
  for (const KvSegment& segment : segments) {
    STRETTO_CHECK(segment.rows <= std::ssize(rows));
    if (segment.rows == 0) continue;
    const KvRow& middle = rows[segment.rows / 2];
    steps += 1.0 * ceil_div(segment.rows * group, tiling.tile_queries * cluster_blocks) *
             ceil_div(middle.hi - middle.lo, tiling.step_keys);
    rows = rows.subspan(segment.rows);
  }
  return steps;
}

// A tree's tails are many short items, which run best in narrow blocks without clusters.
bool has_trees(std::span<const KvRow> rows) {
  return std::ranges::any_of(rows, [](const KvRow& row) { return row.path != 0; });
}

// The wider tiles pay once they are mostly full and there are enough of them to keep every SM busy.
int choose_tiling(const Device& device, const AttentionShape& shape, std::span<const KvSegment> segments,
                  std::span<const KvRow> rows) {
  constexpr int kLeastStepsPerSm = 12;
  constexpr double kWideStepCost = 1.3;  // In steps of a narrow tile.
  const int index = first_tiling(shape, device.hopper);
  const AttentionTiling& narrow = kAttentionTilings[index];
  if (narrow.kernel != AttentionKernel::kSm90Narrow) return index;
  const AttentionTiling& wide = kAttentionTilings[index + 1];
  if (!wide.is_wide() || has_trees(rows)) return index;
  const int group = shape.heads / shape.kv_heads;
  const double wide_steps = estimate_steps(wide, group, segments, rows);
  const double narrow_steps = estimate_steps(narrow, group, segments, rows) * (1 + narrow.blocks_per_head()) / 2;
  const bool enough = wide_steps * shape.kv_heads >= kLeastStepsPerSm * device.sm_count;
  return enough && kWideStepCost * wide_steps < narrow_steps ? index + 1 : index;
}

// Clusters halve the reads from L2, where most tiles have enough queries for both blocks. FP8 is not copied in bulk.
int choose_cluster_blocks(const Device& device, const AttentionTiling& tiling, int group,
                          std::span<const KvSegment> segments, std::span<const KvRow> rows) {
  constexpr double kMostStepsLeft = 0.62;
  if (!device.hopper || device.fp8_kv || device.racecheck || has_trees(rows) ||
      tiling.kernel == AttentionKernel::kSm90Halves) {
    return 1;
  }
  const double paired_steps = estimate_steps(tiling, group, segments, rows, 2);
  return paired_steps < kMostStepsLeft * estimate_steps(tiling, group, segments, rows) ? 2 : 1;
}

// Wide blocks fold the chunks of large heads in memory, which costs more than a step each time. A canvas has enough
// queries to fill the GPU with fewer chunks. The choice must hold for every tiling of a size, since it changes bits.
uint8_t canvas_chunk_shift(int size) { return size > 256 ? 2 : size > 128 ? 1 : 0; }

// Whether one row's keys lie where the other's do, as far as both go.
bool same_slots(uint64_t path, uint64_t other) {
  const auto [shorter, longer] = std::minmax(path, other);
  return shorter == longer || (shorter != 0 && (longer & (2 * std::bit_floor(shorter) - 1)) == shorter);
}

// Its rows' ranges leave no gap, since a slot that nobody sees may hold NaN.
bool can_join(const AttentionItem& item, int query, int lo, int hi) {
  return item.first_query + item.queries == query && lo <= item.hi && item.lo <= hi;
}

void join(AttentionItem& item, int queries, int lo, int hi) {
  item.queries += queries;
  item.lo = std::min(item.lo, lo);
  item.hi = std::max(item.hi, hi);
}

// Whether each segment is one plain row that sees the slot it writes, in a page that no other segment has.
bool decode_apart(std::span<const KvSegment> segments, std::span<const KvRow> rows) {
  if (std::ranges::any_of(segments, [](const KvSegment& segment) { return segment.rows != 1; })) return false;
  for (size_t i = 0; i < segments.size(); ++i) {
    const KvRow& row = rows[i];
    if (row.path != 0 || row.slot < row.lo || row.slot >= row.hi) return false;
    const size_t page = row.slot / kPageSlots;
    const auto has_page = [&](const KvSegment& other) {
      return page < other.pages.size() && other.pages[page] == segments[i].pages[page];
    };
    if (std::ranges::count_if(segments, has_page) > 1) return false;
  }
  return true;
}

class Planner {
 public:
  Planner(const AttentionShape& shape, int tiling, int cluster_blocks, std::span<const KvRow> rows)
      : plan_{.shape = shape, .tiling = tiling, .cluster_blocks = cluster_blocks},
        tiling_(kAttentionTilings[plan_.tiling]),
        rows_(rows),
        group_(shape.heads / shape.kv_heads) {}

  void add_segment(const KvSegment& segment) {
    STRETTO_CHECK(plan_.row_count + segment.rows <= std::ssize(rows_));
    const size_t first_tile = tiles_.size();
    int tree_base = kNoTree;
    for (const KvRow& row : rows_.subspan(plan_.row_count, segment.rows)) {
      STRETTO_CHECK(row.slot < std::ssize(segment.pages) * kPageSlots);
      slots_.push_back(row.slot < 0 ? KvSlot{} : KvSlot{segment.pages[row.slot / kPageSlots], row.slot % kPageSlots});
      if (row.path != 0) tree_base = row.hi - std::popcount(row.path);
      if (row.lo < row.hi) add_queries(row, tree_base, first_tile);
      ++plan_.row_count;
    }
    const std::span tiles = std::span(tiles_).subspan(first_tile);
    add_pages(segment.pages, tiles);
    if (!segment.is_canvas) return;
    for (AttentionItem& tile : tiles) tile.chunk_shift = canvas_chunk_shift(tiling_.size);
  }

  // A tile is split when one block would take much longer over it than the GPU needs for everything. The fuller the
  // tile, the more its partials cost, unless the first item folds half of them.
  void assign_blocks(int sm_count) {
    const double item_load = static_cast<double>(plan_.shape.kv_heads * tiling_.blocks_per_head()) / sm_count;
    double fair_steps = 0;
    for (const AttentionItem& tile : tiles_)
      fair_steps += steps(tile) * ceil_div(tile.queries, tiling_.tile_queries) * item_load;
    // A tree's node costs up to a turn. Tails take as many paths as leaves one tail for each SM.
    const auto nodes = std::ranges::count_if(rows_, [](const KvRow& row) { return row.path != 0; });
    const double fair_turns = static_cast<double>(nodes) * item_load;
    tail_paths_ = std::min(static_cast<int>(std::ceil(fair_turns)), kMaxTailPaths);
    const bool one_block = tiling_.is_wide();
    const ItemShares shares = one_block ? kOneBlockShares : kTwoBlockShares;
    const bool all_long = nodes == 0 && std::ranges::all_of(tiles_, [&](const AttentionItem& tile) {
                            return steps(tile) >= 2 * fair_steps;
                          });
    for (const AttentionItem& tile : tiles_) {
      const double slack = 1.25 + (one_block ? 0 : std::min(1.0, 1.0 * tile.queries / tiling_.tile_queries));
      const Cuts cuts{shares.first * fair_steps, shares.later * fair_steps,
                      all_long ? count_even_items(tile, fair_steps) : 0};
      int folded_end = shared_end(tile);
      if (steps(tile) > slack * fair_steps + kFoldSteps) {
        const int first_end = item_end(tile, folded_end, cuts, 0);
        if (has_room(tile, first_end)) folded_end = first_end;
      }
      if (folded_end < tile.hi) {
        add_in_parts(tile, folded_end, cuts);
      } else {
        items_.push_back(tile);
      }
    }
    std::ranges::stable_sort(items_, std::greater(), [&](const AttentionItem& item) { return steps(item); });
  }

  // A block that folds waits only for blocks before it, which have started.
  void try_to_fuse(int sm_count, std::span<const KvSegment> segments) {
    const size_t blocks = items_.size() * plan_.shape.kv_heads * tiling_.blocks_per_head();
    const size_t floats = size_t{1} * plan_.partial_count * plan_.shape.kv_heads * partial_floats(tiling_.size);
    if (tiling_.kernel != AttentionKernel::kSm90Narrow || plan_.cluster_blocks > 1 || group_ > kMaxFusedGroup ||
        std::cmp_greater(blocks, 2 * sm_count) || floats > kCounters || !decode_apart(segments, rows_)) {
      return;
    }
    plan_.fused = true;
    for (const SplitQuery& split : splits_) {
      const auto last = std::ranges::find(items_.rbegin(), items_.rend(), split.query, &AttentionItem::first_query);
      if (last != items_.rend()) last->folds_from = split.first_partial;
    }
    splits_.clear();
  }

  // Blocks that start early go wherever there is room, and two on one SM would set the pace for all. Only the
  // short items of a fused plan end too soon for that to matter.
  void spread_blocks(const Device& device) {
    constexpr int kLeastSpreadSteps = 8;
    size_t blocks = 0;
    for (const AttentionItem& item : items_) blocks += ceil_div(item.queries, tiling_.tile_queries);
    blocks *= plan_.shape.kv_heads * tiling_.blocks_per_head();
    const bool brief = plan_.fused && !items_.empty() && steps(items_.front()) < kLeastSpreadSteps;
    if (device.hopper && !brief && std::cmp_less_equal(blocks, device.sm_count)) {
      plan_.least_shared_bytes = device.sm_shared_bytes / 2;
    }
  }

  AttentionPlan upload(Queue& queue) {
    plan_.item_count = pad(items_);
    plan_.split_count = pad(splits_);
    plan_.rows = queue.upload_input(rows_);
    plan_.slots = queue.upload_input<KvSlot>(slots_);
    plan_.pages = queue.upload_input<const std::byte*>(pages_);
    plan_.items = queue.upload_input<AttentionItem>(items_);
    plan_.splits = queue.upload_input<SplitQuery>(splits_);
    return plan_;
  }

 private:
  template <class T>
  static int pad(std::vector<T>& list) {
    if (!list.empty()) list.resize(std::bit_ceil(list.size()));
    return static_cast<int>(list.size());
  }

  int steps(int lo, int hi) const { return ceil_div(hi, tiling_.step_keys) - lo / tiling_.step_keys; }
  int steps(const AttentionItem& item) const { return steps(item.lo, item.hi); }

  // Where the keys that all of a tile's queries find in their own slots end, and a tree's tails begin.
  static int shared_end(const AttentionItem& tile) {
    return tile.path_base == kNoTree ? tile.hi : std::min(tile.chunk_start(tile.path_base), tile.hi);
  }

  // Where all tiles are long, their items can run in a single wave. Returns 0 where short ones would do better.
  int count_even_items(const AttentionItem& tile, double fair_steps) const {
    constexpr int kMaxWideItems = 8;  // More would have too few chunks each to come out even.
    constexpr double kLeastWideShare = 0.9;
    constexpr int kMaxLoneSteps = 20;  // Beyond these, a few queries read faster in two blocks on each SM.
    if (tiling_.kernel == AttentionKernel::kSm80) return 0;
    const double fair_items = steps(tile) / fair_steps;
    const int items = static_cast<int>(fair_items);
    if (tiling_.is_wide()) return items <= kMaxWideItems && items >= kLeastWideShare * fair_items ? items : 0;
    const bool paired = 2 * tile.queries <= tiling_.tile_queries && fair_steps > kMaxLoneSteps;
    return paired ? static_cast<int>(2 * fair_items) : items;
  }

  // Where a tile's item number `index` ends. It takes whole chunks from its `lo` on, and at least one.
  int item_end(const AttentionItem& item, int limit, const Cuts& cuts, int index) const {
    const auto is_enough = [&](int hi, int next) {
      const int taken = steps(item.lo, hi);
      if (cuts.even_items == 0) return taken >= (index == 0 ? cuts.first_steps : cuts.later_steps);
      // The next chunk's middle lies beyond this item's share of what is left.
      return (taken + steps(item.lo, next)) * (cuts.even_items - index) > 2 * steps(item.lo, limit);
    };
    int hi = std::min(item.chunk_end(item.lo), limit);
    while (hi < limit) {
      const int next = std::min(item.chunk_end(hi), limit);
      if (is_enough(hi, next)) break;
      hi = next;
    }
    return hi;
  }

  void add_queries(const KvRow& row, int tree_base, size_t first_tile) {
    const int tile_queries = tiling_.tile_queries * plan_.cluster_blocks;
    const int end = (plan_.row_count + 1) * group_;
    for (int query = end - group_; query < end;) {
      if (tiles_.size() == first_tile || tiles_.back().queries == tile_queries ||
          tiles_.back().path_base != tree_base || !can_join(tiles_.back(), query, row.lo, row.hi)) {
        tiles_.push_back({.first_query = query, .lo = row.lo, .hi = row.hi, .path_base = tree_base});
      }
      const int taken = std::min(end - query, tile_queries - tiles_.back().queries);
      join(tiles_.back(), taken, row.lo, row.hi);
      query += taken;
    }
  }

  // Lists the pages of every step that the tiles take, even where a step reaches past the sequence.
  void add_pages(std::span<std::byte* const> pages, std::span<AttentionItem> tiles) {
    if (tiles.empty()) return;
    const int lo = std::ranges::min(tiles, {}, &AttentionItem::lo).lo;
    const int tree_end = tiles.back().path_base == kNoTree ? 0 : tiles.back().path_base + kMaxPathSlots;
    const int hi = std::max(std::ranges::max(tiles, {}, &AttentionItem::hi).hi, tree_end);
    const int first = lo / tiling_.step_keys * tiling_.step_keys / kPageSlots;
    const int end = round_up(hi, tiling_.step_keys) / kPageSlots;
    for (AttentionItem& tile : tiles) tile.page_base = static_cast<int>(pages_.size()) - first;
    for (int page = first; page < end; ++page) pages_.push_back(page < std::ssize(pages) ? pages[page] : nullptr);
  }

  bool has_room(const AttentionItem& tile, int folded_end) const {
    const size_t chunks = 1 + tile.count_chunks(folded_end, tile.hi);
    const size_t partials = (plan_.partial_count + chunks * tile.queries) * plan_.shape.kv_heads;
    return partials * partial_floats(tiling_.size) * sizeof(float) <= kMaxPartialBytes;
  }

  // One item folds the chunks up to `folded_end`. The other shared chunks follow, and then a tree's tails.
  void add_in_parts(AttentionItem tile, int folded_end, const Cuts& cuts) {
    const int end = shared_end(tile);
    const int shared_partials = tile.lo < end ? 1 + tile.count_chunks(folded_end, end) : 0;
    tile.first_partial = plan_.partial_count;
    tile.partial_stride = shared_partials + tile.count_chunks(end, tile.hi);
    plan_.partial_count += tile.queries * tile.partial_stride;
    for (int i = 0; i < tile.queries; ++i) {
      splits_.push_back({tile.first_query + i, tile.first_partial + i * tile.partial_stride, shared_partials});
    }

    int index = 0;
    for (AttentionItem item = tile; item.lo < end; item.lo = item.hi, ++index) {
      const bool first = index == 0;
      item.outcome = first ? Outcome::kOnePartial : Outcome::kPartialPerChunk;
      item.hi = first ? folded_end : item_end(item, end, cuts, index);
      items_.push_back(item);
      item.first_partial += first ? 1 : tile.count_chunks(item.lo, item.hi);
    }
    if (end < tile.hi) add_tails(tile, end, std::span(splits_).last(tile.queries));
  }

  // Whether the tail has a turn for a query on `path`, or room for one.
  bool has_turn(const AttentionItem& tail, uint64_t path) const {
    if (tail.path_count == 0 || path == 0) return tail.path_count == 0 && path == 0;
    return tail.path_count < tail_paths_ || same_slots(tail.paths[tail.path_count - 1], path);
  }

  // Neighbouring queries on one path share a turn.
  void add_tails(const AttentionItem& tile, int first_key, std::span<SplitQuery> queries) {
    const size_t first_tail = items_.size();
    for (const SplitQuery& query : queries) {
      const KvRow& row = rows_[query.query / group_];
      const int lo = std::max(row.lo, first_key);
      if (lo >= row.hi) continue;
      if (items_.size() == first_tail || !has_turn(items_.back(), row.path) ||
          !can_join(items_.back(), query.query, lo, row.hi)) {
        items_.push_back({query.query, 0, lo, row.hi, tile.page_base, Outcome::kPartialPerChunk, tile.chunk_shift,
                          query.first_partial + query.partials, tile.partial_stride, tile.path_base});
      }
      AttentionItem& tail = items_.back();
      join(tail, 1, lo, row.hi);
      if (row.path == 0) continue;
      if (tail.path_count == 0 || !same_slots(tail.paths[tail.path_count - 1], row.path)) ++tail.path_count;
      tail.paths[tail.path_count - 1] |= row.path;
      tail.path_ends[tail.path_count - 1] = static_cast<uint8_t>(tail.queries);
    }
    for (const AttentionItem& tail : std::span(items_).subspan(first_tail)) {
      for (SplitQuery& query : queries.subspan(tail.first_query - tile.first_query, tail.queries)) {
        query.partials += tile.count_chunks(tail.lo, tail.hi);
      }
    }
  }

  AttentionPlan plan_;
  AttentionTiling tiling_;
  std::span<const KvRow> rows_;
  int group_;
  int tail_paths_ = 0;
  std::vector<KvSlot> slots_;
  std::vector<const std::byte*> pages_;
  std::vector<AttentionItem> tiles_;
  std::vector<AttentionItem> items_;
  std::vector<SplitQuery> splits_;
};

}  // namespace

PlaneLayout plane_layout(const Device& device, const AttentionShape& shape) {
  return {kAttentionTilings[first_tiling(shape, device.hopper)].size, device.fp8_kv};
}

size_t page_layer_bytes(const Device& device, const AttentionShape& shape) {
  return size_t{2} * shape.kv_heads * plane_layout(device, shape).bytes();
}

const AttentionPlan* plan_attention(Queue& queue, const AttentionShape& shape, std::span<const KvSegment> segments,
                                    std::span<const KvRow> rows) {
  const int tiling = choose_tiling(queue.device(), shape, segments, rows);
  const int group = shape.heads / shape.kv_heads;
  Planner planner(shape, tiling,
                  choose_cluster_blocks(queue.device(), kAttentionTilings[tiling], group, segments, rows), rows);
  for (const KvSegment& segment : segments) planner.add_segment(segment);
  planner.assign_blocks(queue.device().sm_count);
  planner.try_to_fuse(queue.device().sm_count, segments);
  planner.spread_blocks(queue.device());
  const AttentionPlan plan = planner.upload(queue);
  return new (queue.take_input_memory(sizeof(AttentionPlan)).host) AttentionPlan(plan);
}

}  // namespace stretto::cuda
