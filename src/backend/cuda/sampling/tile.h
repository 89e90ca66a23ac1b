// What the scoring kernels share. They work on a *tile* of rows whose logits lie in a workspace.
//
// A row is cut into *slices*, which the whole GPU sums up, and those into *groups*, of which it notes the maxima. One
// block then finishes the row, and reads only the groups whose maxima can matter.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <span>

#include "backend/cuda/matmul/matrix.h"
#include "backend/cuda/runtime/queue.h"
#include "backend/scoring.h"

namespace stretto::cuda {

inline constexpr int kMaxTileRows = 256;
inline constexpr int kGroupTokens = 128;
inline constexpr int kSliceGroups = 8;

// A belief over at most this many tokens gathers their rows of the head. A wider one takes a matmul with all of it.
inline constexpr int kMaxGatheredTokens = 512;

// A ScoreRequest in staged memory. Filters that keep everything are turned off.
struct RowRequest {
  const Adjustment* adjustments = nullptr;
  const int32_t* adjustment_starts = nullptr;  // Where each group's begin, and the last group's end.
  const uint32_t* allowed = nullptr;           // Padded to whole groups.
  float* soft_embedding = nullptr;
  uint64_t key = 0;
  Token excluded = kNoToken;
  float sharpness = 0;  // 1 / temperature, or 0 to pick the best.
  int top_k = 0;
  float top_p = 1;
  float max_gap = 0;  // How far min_p lets a candidate trail the best.
  float noise_weight = 1;
  float belief_sharpness = 0;
  int belief_top_k = 0;
  int alternatives = 0;
  int belief_row = 0;  // Its place among the rows that embed by matmul.

  constexpr bool constrained() const { return adjustments != nullptr || allowed != nullptr || excluded != kNoToken; }
  constexpr bool draws_widely() const { return sharpness > 0 && top_k == 0 && belief_top_k == 0; }
  constexpr bool embeds_by_matmul() const {
    return soft_embedding != nullptr && (belief_top_k == 0 || belief_top_k > kMaxGatheredTokens);
  }
  // The draw's pass over the logits then writes the belief's shares too.
  constexpr bool shares_while_drawing() const { return draws_widely() && embeds_by_matmul(); }
};

// Values are `ordered`, and ranks are `rank`s (rows.cuh).
struct alignas(8) GroupMaxima {
  uint32_t logit;
  uint32_t candidate;
};

struct alignas(16) SliceSums {
  float largest;  // The sums are of terms relative to this logit.
  float softmax;
  float belief;
  float surprise;  // The sum of -weight * ln(weight) of the belief.
};

// Of the rows that draw widely, before any filter.
struct GroupDraw {
  uint64_t rank;       // Of the best noisy score, or 0 if the group cannot win.
  uint64_t mass;       // The candidates' weights, in fixed point.
  uint32_t candidate;  // The winner's value.
};

// p = exp((z - largest) * belief_sharpness) / total for the tokens that rank at least `floor`.
struct Belief {
  uint64_t floor;
  float largest;
  float total;
};

struct ScoringTile {
  int rows = 0;
  int tokens = 0;
  int groups = 0;
  int slices = 0;
  float soft_cap = 0;
  const Token* token_ids = nullptr;
  const RowRequest* requests = nullptr;
  float* logits = nullptr;               // [rows, groups * kGroupTokens], before the soft cap.
  GroupMaxima* maxima = nullptr;         // [rows, groups].
  SliceSums* sums = nullptr;             // [rows, slices].
  uint32_t* slice_candidates = nullptr;  // [rows, slices], the largest.
  GroupDraw* draws = nullptr;            // [rows, groups].
  Belief* beliefs = nullptr;             // [rows].
  Score* scores = nullptr;               // [rows].
};

struct BeliefMatmul;

// The stages, in their order.

// Fills `logits` for a head with a shortlist; `cluster_scores` has the tile's rows.
void shortlist_logits(Queue& queue, const ScoringTile& tile, Rows hidden, const PackedMatrix& head,
                      const Shortlist& shortlist);
void summarize_slices(Queue& queue, const ScoringTile& tile);
void draw_groups(Queue& queue, const ScoringTile& tile, const BeliefMatmul& matmul);
void finish_rows(Queue& queue, const ScoringTile& tile, const PackedMatrix& head);
void share_beliefs(Queue& queue, const ScoringTile& tile, const BeliefMatmul& matmul);
void embed_beliefs(Queue& queue, const ScoringTile& tile, const BeliefMatmul& matmul);

}  // namespace stretto::cuda
