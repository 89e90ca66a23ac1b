// What a decoder asks of the models: rows to run, and what it wants back from each.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "backend/scoring.h"
#include "cache/sequence_cache.h"
#include "runtime/image_grid.h"

namespace stretto {

class Model;

// The path that a segment's rows take through a model. A pass keeps the rows of each together.
enum class Variant : uint8_t {
  kBase,
  kDraft,    // Nemotron with its draft LoRA.
  kDecoder,  // DiffusionGemma's decoder: self-conditioning, and its own layer scalars.
  kContext,  // A drafter's rows that take the target's features.
};

struct Row {
  Token token = kNoToken;  // May be the picked_token of an earlier pass of the same plan.
  int position = 0;
  int slot = 0;  // Where its keys and values go; -1 for nowhere.

  // It belongs to the block [block_begin, block_end), whose rows see each other, and sees all keys before that. A
  // causal row is a block of one. A sliding layer limits the earlier keys to the window that ends at `window_end`.
  int block_begin = 0;
  int block_end = 0;
  int window_end = 0;
  uint64_t path = 0;  // For a node of a draft tree: as KvRow::path.

  // Rows of HiddenRows, each optional. By model and variant, `input` is an image cell, a self-conditioning vector, the
  // target's features, or a hidden state to blend in.
  const float* input = nullptr;
  float* features = nullptr;  // Receives the residual stream at the tapped layers.
  float* hidden = nullptr;    // Receives the final hidden state, or a drafter's next state.

  int score = -1;  // Its request among the plan's, if it wants one.
};

// Some rows of one sequence.
struct Segment {
  Model* model = nullptr;
  SequenceCache* cache = nullptr;
  Variant variant = Variant::kBase;
  int pass_index = 0;  // A plan's passes run in this order, with no round trip to the host between them.
  int drafts = 0;      // How many of the last rows may turn out not to be committed.
  float blend = 0;     // The share of each row's `input` in the hidden state that is scored.

  // In a row that asks for alternatives, these tokens are listed first, however unlikely. Each costs a row of the head.
  std::span<const Token> listed_tokens;

  std::span<const ImageGrid> images;  // All of the sequence's, ascending. They shift the positions of multimodal RoPE.

  int first_row = 0;  // Set by Plan::add.
  int rows = 0;
};

// A score's log-probabilities ignore every bias, so this one makes the head report the log-probability of `token`.
inline Adjustment forcing(Token token) { return {.token = token, .bias = 1e30F}; }

class Plan {
 public:
  void clear();
  bool empty() const { return segments_.empty(); }

  // Add a segment of rows from `position` on, whose slots are their positions: causal ones, or one block. The rows can
  // be changed until the next segment is added.
  std::span<Row> add_causal(const Segment& segment, int position, std::span<const Token> tokens);
  std::span<Row> add_block(const Segment& segment, int position, std::span<const Token> tokens);

  // The same for whole blocks of `block` rows each, one after another.
  std::span<Row> add_blocks(const Segment& segment, int position, std::span<const Token> tokens, int block);

  // The same for some rows of the block `tokens`, in ascending order. The others keep the KV that they last wrote.
  std::span<Row> add_block_rows(const Segment& segment, int position, std::span<const Token> tokens,
                                std::span<const int> indices);

  // Causal rows that branch: row i follows row parents[i], an earlier one, and row 0 is the root.
  std::span<Row> add_tree(const Segment& segment, int position, std::span<const Token> tokens,
                          std::span<const int> parents);

  // Asks for a row's score, and returns its index among the plan's scores.
  int score(Row& row, const ScoreRequest& request);

  // Empty storage for a request's `adjustments`, which lasts until `clear`.
  std::vector<Adjustment>& new_adjustments();

  // Makes sure that every slot has a page. Throws CacheFull.
  void reserve_slots() const;

  std::span<const Segment> segments() const { return segments_; }
  std::span<const Row> rows() const { return rows_; }
  std::span<const Row> rows(const Segment& segment) const { return rows().subspan(segment.first_row, segment.rows); }
  std::span<const ScoreRequest> requests() const { return requests_; }

 private:
  std::span<Row> add(Segment segment, size_t rows);

  std::vector<Segment> segments_;
  std::vector<Row> rows_;
  std::vector<ScoreRequest> requests_;
  std::deque<std::vector<Adjustment>> adjustments_;
  size_t adjustments_used_ = 0;
};

}  // namespace stretto
