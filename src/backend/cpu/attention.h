#pragma once

#include <span>
#include <vector>

#include "backend/attention.h"
#include "backend/cpu/machine.h"

namespace stretto::cpu {

void move_kv(Machine& machine, const MoveKv& op);

// The CPU's AttentionPlan. It can be filled again for another pass, and keeps its memory.
class AttentionWork {
 public:
  void plan(const AttentionShape& shape, std::span<const KvSegment> segments, std::span<const KvRow> rows);
  void run(Machine& machine, const Attention& op, Scratch& shared) const;

 private:
  // Consecutive queries of one sequence, which read the keys of a KV head together. With G query heads for each KV
  // head, query i is the (i % G)-th of them in row i / G.
  struct Tile {
    int first_query;
    int queries;
    int first_page;  // Of its sequence, in pages_.
    int first_chunk;
    int chunks;
    int chunks_before;  // In all earlier tiles.
  };
  class TileRun;

  void add_tiles(int first_row, int end_row, int first_page);
  void store_head(const Machine& machine, const Attention& op, int head, int first_row, int end_row) const;
  void store_kv(Machine& machine, const Attention& op) const;
  int group() const { return shape_.heads / shape_.kv_heads; }

  AttentionShape shape_;
  std::vector<std::byte*> pages_;
  std::vector<KvRow> rows_;
  std::vector<std::byte*> written_pages_;  // For each row; null if it writes nothing.
  std::vector<Tile> tiles_;
  int chunks_ = 0;
  int64_t visible_keys_ = 0;
};

}  // namespace stretto::cpu
