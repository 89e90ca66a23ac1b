#include "backend/cuda/sampling/scoring.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "backend/cuda/matmul/matmul.h"
#include "backend/cuda/sampling/soft_embedding.h"
#include "backend/cuda/sampling/tile.h"
#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr int kGroupWords = kGroupTokens / 32;

// It stays finite when it is turned to base 2.
float sharpness(float temperature) {
  return temperature > 0 ? std::min(1 / temperature, std::numeric_limits<float>::max() / 2) : 0;
}

// One staged block for the masks and adjustments of a tile, so that what is staged later stays put as they change.
// The rows of a canvas have the same adjustments, which are staged once.
class Constraints {
 public:
  Constraints(Queue& queue, std::span<const ScoreRequest> requests, int groups) : groups_(groups) {
    size_t bytes = 0;
    std::span<const Adjustment> last;
    for (const ScoreRequest& request : requests) {
      if (!request.allowed.empty()) bytes += sizeof(uint32_t) * groups * kGroupWords;
      if (request.adjustments.empty() || same(request.adjustments, last)) continue;
      last = request.adjustments;
      bytes += last.size_bytes() + sizeof(int32_t) * (groups + 1);
    }
    if (bytes > 0) rest_ = queue.take_input_memory(bytes);
  }

  void upload(const ScoreRequest& request, RowRequest& row) {
    if (!request.allowed.empty()) {
      const std::span words = take(groups_ * kGroupWords, row.allowed);
      const size_t given = std::min(words.size(), request.allowed.size());
      std::fill(std::copy_n(request.allowed.begin(), given, words.begin()), words.end(), 0);
    }
    if (request.adjustments.empty()) return;
    if (!same(request.adjustments, last_)) upload_adjustments(request.adjustments);
    row.adjustments = last_staged_;
    row.adjustment_starts = last_starts_;
  }

 private:
  static bool same(std::span<const Adjustment> a, std::span<const Adjustment> b) {
    return a.data() == b.data() && a.size() == b.size();
  }

  void upload_adjustments(std::span<const Adjustment> adjustments) {
    last_ = adjustments;
    std::ranges::copy(adjustments, take(adjustments.size(), last_staged_).begin());
    const std::span starts = take(groups_ + 1, last_starts_);
    int32_t next = 0;
    for (int group = 0; group <= groups_; ++group) {
      while (next < std::ssize(adjustments) && adjustments[next].token < group * kGroupTokens) ++next;
      starts[group] = next;
    }
  }

  template <class T>
  std::span<T> take(size_t count, const T*& device) {
    device = reinterpret_cast<const T*>(rest_.device);
    const std::span host(reinterpret_cast<T*>(rest_.host), count);
    rest_ = {rest_.device + host.size_bytes(), rest_.host + host.size_bytes()};
    return host;
  }

  int groups_;
  Arena::Block rest_;
  std::span<const Adjustment> last_;
  const Adjustment* last_staged_ = nullptr;
  const int32_t* last_starts_ = nullptr;
};

RowRequest row_request(const ScoreRequest& request, int tokens) {
  STRETTO_CHECK(request.alternatives <= kMaxAlternatives);
  const bool believes = request.belief_temperature > 0;
  return {.soft_embedding = believes ? request.soft_embedding : nullptr,
          .key = request.key,
          .excluded = request.excluded,
          .sharpness = sharpness(request.temperature),
          .top_k = request.top_k < tokens ? request.top_k : 0,
          .top_p = request.top_p,
          .max_gap = request.min_p > 0 ? -request.temperature * std::log(std::min(request.min_p, 1.0F))
                                       : std::numeric_limits<float>::infinity(),
          .noise_weight = request.noise_weight,
          .belief_sharpness = sharpness(request.belief_temperature),
          .belief_top_k = believes && request.belief_top_k < tokens ? request.belief_top_k : 0,
          .alternatives = request.alternatives};
}

void score_tile(Queue& queue, const Scoring& op) {
  const int rows = op.hidden.count;
  const int tokens = op.head->outputs();
  const int groups = ceil_div(tokens, kGroupTokens);
  const int slices = ceil_div(groups, kSliceGroups);

  const Arena::Block staged = queue.take_input_memory(rows * sizeof(RowRequest));
  const std::span requests(reinterpret_cast<RowRequest*>(staged.host), rows);
  Constraints constraints(queue, op.requests, groups);
  std::array<int32_t, kMaxTileRows> matmul_rows;
  size_t matmul_count = 0;
  for (int row = 0; row < rows; ++row) {
    requests[row] = row_request(op.requests[row], tokens);
    constraints.upload(op.requests[row], requests[row]);
    requests[row].belief_row = static_cast<int>(matmul_count);
    if (requests[row].embeds_by_matmul()) matmul_rows[matmul_count++] = row;
  }

  Workspace workspace(queue);
  const Rows logits = workspace.take_rows(rows, groups * kGroupTokens, Element::kF32).columns(0, tokens);
  const ScoringTile tile{.rows = rows,
                         .tokens = tokens,
                         .groups = groups,
                         .slices = slices,
                         .soft_cap = op.soft_cap,
                         .token_ids = op.token_ids.size > 0 ? op.token_ids.data : nullptr,
                         .requests = reinterpret_cast<const RowRequest*>(staged.device),
                         .logits = reinterpret_cast<float*>(logits.data),
                         .maxima = workspace.take<GroupMaxima>(rows * groups),
                         .sums = workspace.take<SliceSums>(rows * slices),
                         .slice_candidates = workspace.take<uint32_t>(rows * slices),
                         .draws = workspace.take<GroupDraw>(rows * groups),
                         .beliefs = workspace.take<Belief>(rows),
                         .scores = queue.claim_scores(op.first_score, rows)};
  const PackedMatrix& head = packed(*op.head);
  if (op.shortlist.cluster_scores) {
    shortlist_logits(queue, tile, op.hidden, head, op.shortlist);
  } else {
    head_matmul(queue, {.x = op.hidden, .weights = op.head, .out = logits});
  }
  summarize_slices(queue, tile);
  const BeliefMatmul beliefs = plan_belief_matmul(queue, workspace, head, std::span(matmul_rows).first(matmul_count));
  if (std::ranges::any_of(requests, &RowRequest::draws_widely)) draw_groups(queue, tile, beliefs);
  finish_rows(queue, tile, head);
  if (std::ranges::count_if(requests, &RowRequest::shares_while_drawing) < beliefs.rows)
    share_beliefs(queue, tile, beliefs);
  if (beliefs.rows > 0) embed_beliefs(queue, tile, beliefs);
}

}  // namespace

void score(Queue& queue, const Scoring& op) {
  STRETTO_CHECK(std::ssize(op.requests) == op.hidden.count);
  for (int first = 0; first < op.hidden.count; first += kMaxTileRows) {
    const int rows = std::min(kMaxTileRows, op.hidden.count - first);
    Scoring tile = op;
    tile.hidden = op.hidden.slice(first, rows);
    if (op.shortlist.cluster_scores) tile.shortlist.cluster_scores = op.shortlist.cluster_scores.slice(first, rows);
    tile.requests = op.requests.subspan(first, rows);
    tile.first_score += first;
    score_tile(queue, tile);
  }
}

}  // namespace stretto::cuda
