#include "backend/cpu/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"

namespace stretto::cpu {
namespace {

constexpr int kTileQueries = 8 * kMaxTileRows;

constexpr int kCostPerNumber = 16;  // Of storing a key, each of whose numbers goes to another cache line.

// With fewer tasks than this for each thread, the chunks of a tile become tasks of their own.
constexpr int kMinTasksPerThread = 4;

void normalize_and_rotate(const Kernels& kernels, const Attention& op, const float* head, int size, const Rows& weights,
                          int row, float* out) {
  if (weights) {
    kernels.norm(head, size, row_of(weights, 0), op.epsilon, nullptr, 1, out);
  } else {
    std::copy_n(head, size, out);
  }
  const auto& [angles, span] = op.rotation;
  if (angles && span > 1) kernels.rotate(out, row_of(angles, row), angles.width / 2, span);
}

}  // namespace

void move_kv(Machine& machine, const MoveKv& op) {
  for (const SlotMove& move : op.moves) {
    STRETTO_CHECK(move.to >= 0 && move.to <= move.from && move.from < std::ssize(op.pages) * kPageSlots);
  }
  const HeadLayout layout = machine.head_layout(op.shape);
  const int heads = op.layers * op.shape.kv_heads;
  machine.pool.run(heads, std::ssize(op.moves) * heads * layout.head_size * kCostPerNumber, [&](int head, int) {
    const auto head_of = [&](int slot) { return op.pages[slot / kPageSlots] + head * layout.bytes(); };
    for (const auto& [from, to] : op.moves) {
      machine.kernels.move_kv_slot(layout, from % kPageSlots, head_of(from), to % kPageSlots, head_of(to));
    }
  });
}

// One tile and one KV head. Whether its chunks are computed here or by other tasks, they are folded alike.
class AttentionWork::TileRun {
 public:
  TileRun(const AttentionWork& work, const Machine& machine, const Attention& op, const Tile& tile, int kv_head)
      : kernels_(machine.kernels), op_(op), tile_(tile), group_(work.group()), first_head_(kv_head * group_) {
    chunk_.layout = machine.head_layout(work.shape_);
    chunk_.pages = work.pages_.data() + tile.first_page;
    chunk_.head_offset = op.layer_offset + kv_head * chunk_.layout.bytes();
    chunk_.count = tile.queries;
    chunk_.visible = visible_;
    for (int query = 0; query < tile.queries; ++query) visible_[query] = work.rows_[row(query)];
  }

  void prepare_queries(float* queries) {
    chunk_.queries = queries;
    for (int query = 0; query < tile_.queries; ++query, queries += kQueryStride) {
      normalize_and_rotate(kernels_, op_, head_of(op_.q, query), size(), op_.q_norm, row(query), queries);
      const float row_scale = op_.row_scales.data != nullptr ? op_.row_scales.data[row(query)] : 1;
      kernels_.combine(queries, op_.scale * row_scale, nullptr, 0, size(), queries);
    }
  }

  void select_chunk(int index, std::byte* partials) {
    chunk_.first_key = (tile_.first_chunk + index) * kChunkKeys;
    chunk_.partials = partials;
  }

  void attend() const { kernels_.attend(chunk_); }

  // Adds the selected chunk to the results, which its query's last chunk also normalizes.
  void fold() {
    const int end_key = chunk_.first_key + kChunkKeys;
    for (int query = 0; query < tile_.queries; ++query) {
      const KvRow& keys = visible_[query];
      if (keys.hi <= chunk_.first_key || keys.lo >= end_key) continue;
      PartialAttention& partial = chunk_.partial(query);
      Total& total = totals_[query];
      const bool is_first = keys.lo >= chunk_.first_key;
      float old_factor = 0;
      float new_factor = 1;
      if (is_first) {
        total = {partial.largest, partial.weight_sum};
      } else {
        const float largest = std::max(total.largest, partial.largest);
        old_factor = std::exp(total.largest - largest);
        new_factor = std::exp(partial.largest - largest);
        total = {largest, total.weight_sum * old_factor + partial.weight_sum * new_factor};
      }
      const float scale = keys.hi <= end_key ? 1 / total.weight_sum : 1;
      float* out = head_of(op_.out, query);
      kernels_.combine(partial.sums(), new_factor * scale, is_first ? nullptr : out, old_factor * scale, size(), out);
    }
  }

 private:
  struct Total {
    float largest;
    float weight_sum;
  };

  int size() const { return chunk_.layout.head_size; }
  int row(int query) const { return (tile_.first_query + query) / group_; }
  float* head_of(const Rows& rows, int query) const {
    return row_of(rows, row(query)) + (first_head_ + (tile_.first_query + query) % group_) * size();
  }

  const Kernels& kernels_;
  const Attention& op_;
  const Tile& tile_;
  int group_;
  int first_head_;
  AttentionChunk chunk_;
  KvRow visible_[kTileQueries];
  Total totals_[kTileQueries];
};

void AttentionWork::plan(const AttentionShape& shape, std::span<const KvSegment> segments,
                         std::span<const KvRow> rows) {
  STRETTO_CHECK(shape.head_size <= kMaxHeadSize && shape.kv_heads > 0 && shape.heads % shape.kv_heads == 0);
  shape_ = shape;
  rows_.assign(rows.begin(), rows.end());
  pages_.clear();
  written_pages_.clear();
  tiles_.clear();
  chunks_ = 0;
  visible_keys_ = 0;

  int row = 0;
  for (const KvSegment& segment : segments) {
    const int first_page = static_cast<int>(pages_.size());
    pages_.insert(pages_.end(), segment.pages.begin(), segment.pages.end());
    const int end_row = row + segment.rows;
    STRETTO_CHECK(end_row <= std::ssize(rows));
    add_tiles(row, end_row, first_page);
    for (; row < end_row; ++row) {
      const KvRow& keys = rows[row];
      const int end_slot = keys.hi - std::popcount(keys.path) + static_cast<int>(std::bit_width(keys.path));
      STRETTO_CHECK(std::max(keys.slot + 1, end_slot) <= std::ssize(segment.pages) * kPageSlots);
      written_pages_.push_back(keys.slot < 0 ? nullptr : segment.pages[keys.slot / kPageSlots]);
      visible_keys_ += keys.hi - keys.lo;
    }
  }
  STRETTO_CHECK(row == std::ssize(rows));
}

void AttentionWork::add_tiles(int first_row, int end_row, int first_page) {
  const int end = end_row * group();
  for (int first = first_row * group(); first < end; first += kTileQueries) {
    const int queries = std::min(kTileQueries, end - first);
    int lo = rows_[first / group()].lo;
    int hi = 0;
    for (int row = first / group(); row <= (first + queries - 1) / group(); ++row) {
      lo = std::min(lo, rows_[row].lo);
      hi = std::max(hi, rows_[row].hi);
    }
    if (lo >= hi) continue;
    tiles_.push_back(
        {first, queries, first_page, lo / kChunkKeys, ceil_div(hi, kChunkKeys) - lo / kChunkKeys, chunks_});
    chunks_ += tiles_.back().chunks;
  }
}

void AttentionWork::store_head(const Machine& machine, const Attention& op, int head, int first_row,
                               int end_row) const {
  const Kernels& kernels = machine.kernels;
  const int size = shape_.head_size;
  const HeadLayout layout = machine.head_layout(shape_);
  float key[kMaxHeadSize];
  float normalized[kMaxHeadSize];
  for (int row = first_row; row < end_row; ++row) {
    if (written_pages_[row] == nullptr) continue;
    normalize_and_rotate(kernels, op, row_of(op.k, row) + head * size, size, op.k_norm, row, key);
    const float* value = row_of(op.v, row) + head * size;
    if (op.normalize_v) kernels.norm(value, size, nullptr, op.epsilon, nullptr, 1, normalized);
    kernels.store_kv_slot(key, op.normalize_v ? normalized : value, layout, rows_[row].slot % kPageSlots,
                          written_pages_[row] + op.layer_offset + head * layout.bytes());
  }
}

void AttentionWork::store_kv(Machine& machine, const Attention& op) const {
  const int rows = static_cast<int>(rows_.size());
  const int row_blocks = ceil_div(rows, kPageSlots);
  machine.pool.run(shape_.kv_heads * row_blocks, int64_t{rows} * op.k.width * kCostPerNumber, [&](int task, int) {
    const int first = task % row_blocks * kPageSlots;
    store_head(machine, op, task / row_blocks, first, std::min(rows, first + kPageSlots));
  });
}

void AttentionWork::run(Machine& machine, const Attention& op, Scratch& shared) const {
  const int tiles = op.q ? static_cast<int>(tiles_.size()) : 0;
  const int threads = machine.pool.size();
  const bool split = threads > 1 && chunks_ > tiles && tiles * shape_.kv_heads < kMinTasksPerThread * threads;

  // A task that is the only one to read a head also stores it, which saves a job and leaves the lines in its cache.
  const bool readers_store = op.k && tiles == 1 && !split;
  if (op.k && !readers_store) store_kv(machine, op);
  if (tiles == 0) return;

  const int64_t work = visible_keys_ * op.q.width;
  const int most_queries = std::ranges::max(tiles_, {}, &Tile::queries).queries;
  const size_t partials_bytes = most_queries * AttentionChunk::partial_bytes(machine.head_layout(shape_));
  const size_t queries_bytes = sizeof(float) * most_queries * kQueryStride;

  auto* all_partials = shared.reserve<std::byte>(split ? partials_bytes * chunks_ * shape_.kv_heads : 0);
  if (split) {
    machine.pool.run(chunks_ * shape_.kv_heads, work, [&](int task, int thread) {
      const Tile& tile = *std::prev(std::ranges::upper_bound(tiles_, task % chunks_, {}, &Tile::chunks_before));
      TileRun run(*this, machine, op, tile, task / chunks_);
      run.prepare_queries(machine.thread_scratch[thread].reserve<float>(queries_bytes / sizeof(float)));
      run.select_chunk(task % chunks_ - tile.chunks_before, all_partials + task * partials_bytes);
      run.attend();
    });
  }

  // Later rows see more keys. They go first, so that the threads finish together.
  machine.pool.run(tiles * shape_.kv_heads, split ? work / kChunkKeys : work, [&](int task, int thread) {
    const int kv_head = task / tiles;
    if (readers_store) store_head(machine, op, kv_head, 0, static_cast<int>(rows_.size()));
    const Tile& tile = tiles_[tiles - 1 - task % tiles];
    TileRun run(*this, machine, op, tile, kv_head);
    auto* memory = machine.thread_scratch[thread].reserve<std::byte>(queries_bytes + partials_bytes);
    if (!split) run.prepare_queries(reinterpret_cast<float*>(memory));
    for (int chunk = 0; chunk < tile.chunks; ++chunk) {
      const size_t place = kv_head * chunks_ + tile.chunks_before + chunk;
      run.select_chunk(chunk, split ? all_partials + place * partials_bytes : memory + queries_bytes);
      if (!split) run.attend();
      run.fold();
    }
  });
}

}  // namespace stretto::cpu
