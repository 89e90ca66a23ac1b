#include "backend/cpu/scoring.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "backend/cpu/matmul.h"
#include "base/error.h"

namespace stretto::cpu {
namespace {

constexpr int kBlockBands = 8;
constexpr int kBlockOutputs = kBlockBands * kStripOutputs;
constexpr size_t kTileBudget = size_t{64} << 20;  // Bytes of logits and selections that a tile of rows may keep.

bool has_belief(const ScoreRequest& request) { return request.belief_temperature > 0; }

// How many of the largest logits decide the pick and the belief, or 0 if all do.
int deciding_logits(const ScoreRequest& request, int outputs) {
  if (has_belief(request)) return request.belief_top_k < outputs ? request.belief_top_k : 0;
  if (request.temperature > 0 || !request.adjustments.empty() || !request.allowed.empty()) return 0;
  return request.excluded == kNoToken ? 1 : 2;
}

// Off a power of two, so that rows fall in different cache sets.
size_t logits_stride(const Matrix& head) { return round_up(head.outputs(), kBlockOutputs) + kStripOutputs + 16; }

Scoring rows_of(Scoring op, int first, int count) {
  op.hidden = op.hidden.slice(first, count);
  op.requests = op.requests.subspan(first, count);
  if (Rows& scores = op.shortlist.cluster_scores) scores = scores.slice(first, count);
  return op;
}

}  // namespace

void Scorer::run(const Scoring& op, std::span<Score> scores) {
  const int rows = op.hidden.count;
  STRETTO_CHECK(std::ssize(op.requests) == rows && op.hidden.width == op.head->inputs());
  for (int first = 0; first < rows;) {
    const int even_share = (rows - first) / ceil_div(rows - first, kMaxMatmulRows);
    const int count = plan_tile(rows_of(op, first, even_share));
    run_tile(rows_of(op, first, count), scores.subspan(first, count));
    first += count;
  }
}

// Takes as many of the rows as fit the budget, and returns their number.
int Scorer::plan_tile(const Scoring& op) {
  const int outputs = op.head->outputs();
  const size_t stride = logits_stride(*op.head);
  rows_.clear();
  size_t bytes = 0;
  size_t kept_rows = 0;
  for (const ScoreRequest& request : op.requests) {
    if (bytes >= kTileBudget) break;
    STRETTO_CHECK(request.alternatives <= kMaxAlternatives);
    const int deciding = deciding_logits(request, outputs);
    const int wanted = std::max(deciding, request.alternatives);
    rows_.push_back({.largest_wanted = wanted,
                     .blends_all = deciding == 0 && has_belief(request) && request.soft_embedding != nullptr});
    kept_rows += deciding == 0 ? 1 : 0;
    bytes += (deciding == 0 ? sizeof(float) * stride : 0) + 2 * sizeof(RankedLogit) * wanted * threads_.size();
  }

  auto* logits = logits_.reserve<float>(kept_rows * stride);
  for (size_t row = 0; row < rows_.size(); ++row) {
    if (deciding_logits(op.requests[row], outputs) == 0) rows_[row].all_logits = std::exchange(logits, logits + stride);
  }
  for (ThreadState& state : threads_) {
    state.largest.resize(std::max(state.largest.size(), rows_.size()));
    for (size_t row = 0; row < rows_.size(); ++row) state.largest[row].reset(rows_[row].largest_wanted);
  }
  return static_cast<int>(rows_.size());
}

void Scorer::run_tile(const Scoring& op, std::span<Score> scores) {
  const PackedMatrix& head = packed(*op.head);
  const int rows = op.hidden.count;
  const int64_t logits = int64_t{rows} * head.outputs();
  ThreadPool& pool = machine_.pool;

  const PackedRows input = head.place_input(rows, input_.reserve<std::byte>(head.input_bytes(rows)));
  listed_.assign(op.shortlist.cluster_scores ? logits : 0, 0);
  pool.run(rows, int64_t{rows} * head.inputs(), [&](int row, int thread) {
    head.pack_row(machine_.kernels, row_of(op.hidden, row), row, input);
    if (!listed_.empty()) mark_shortlist(op, row, thread);
  });

  blocks_ = ceil_div(static_cast<int>(head.bands().size()), kBlockBands);
  block_sums_.resize(static_cast<size_t>(blocks_) * rows);
  pool.run(blocks_, logits * head.inputs(), [&](int block, int thread) { run_block(op, input, block, thread); });
  pool.run(rows, logits, [&](int row, int thread) { scores[row] = finish_row(op, row, thread); });
  blend_all(op);
}

void Scorer::mark_shortlist(const Scoring& op, int row, int thread) {
  const auto& [cluster_scores, top_clusters, members] = op.shortlist;
  const int cluster_size = members.size / cluster_scores.width;
  LargestLogits& clusters = threads_[thread].clusters;
  clusters.reset(top_clusters);
  clusters.offer(machine_.kernels, row_of(cluster_scores, row), cluster_scores.width, 0, nullptr);
  uint8_t* listed = &listed_[static_cast<size_t>(row) * op.head->outputs()];
  for (const RankedLogit& cluster : clusters.sorted()) {
    for (const Token member : std::span(members.data + cluster.index * cluster_size, cluster_size)) {
      STRETTO_CHECK(member >= 0 && member < op.head->outputs());
      listed[member] = 1;
    }
  }
}

void Scorer::run_block(const Scoring& op, const PackedRows& input, int block, int thread) {
  constexpr int kStride = kBlockOutputs + 16;
  const Kernels& kernels = machine_.kernels;
  const PackedMatrix& head = packed(*op.head);
  const int rows = input.count;
  const auto later_bands = head.bands().subspan(static_cast<size_t>(block) * kBlockBands);
  const auto bands = later_bands.first(std::min<size_t>(kBlockBands, later_bands.size()));
  const int first = bands.front().first_output;
  const int size = bands.back().first_output + bands.back().outputs - first;
  const auto listed = [&](int row) { return &listed_[static_cast<size_t>(row) * head.outputs()]; };

  auto* logits = machine_.thread_scratch[thread].reserve<float>(rows * (kStride + 2 * kStripOutputs));
  float* sums = logits + rows * kStride;
  for (const PackedMatrix::Band& band : bands) {
    bool wanted = listed_.empty();
    for (int row = 0; row < rows && !wanted; ++row) {
      wanted = std::memchr(listed(row) + band.first_output, 1, band.outputs) != nullptr;
    }
    if (wanted) head.multiply(kernels, band, input, sums, sums + rows * kStripOutputs);
    for (int row = 0; row < rows; ++row) {
      float* z = logits + row * kStride + band.first_output - first;
      wanted ? std::copy_n(sums + row * kStripOutputs, kStripOutputs, z) : std::fill_n(z, kStripOutputs, 0.0F);
    }
  }

  for (int row = 0; row < rows; ++row) {
    float* z = logits + row * kStride;
    if (op.soft_cap > 0) kernels.soft_cap(z, size, op.soft_cap);
    if (!listed_.empty()) {
      const uint8_t* is_listed = listed(row) + first;
      for (int i = 0; i < size; ++i) z[i] = is_listed[i] != 0 ? z[i] : -INFINITY;
    }
    const float largest = std::max(kernels.largest(z, size), std::numeric_limits<float>::lowest());
    block_sums_[block * rows + row] = {largest, kernels.exponentiate(z, size, largest, 1, nullptr).sum};
    threads_[thread].largest[row].offer(kernels, z, size, first, op.token_ids.data);
    if (rows_[row].all_logits != nullptr) std::copy_n(z, size, rows_[row].all_logits + first);
  }
}

double Scorer::log_sum_exp(int row) const {
  const auto of_block = [&](int block) { return block_sums_[block * rows_.size() + row]; };
  float largest = -INFINITY;
  for (int block = 0; block < blocks_; ++block) largest = std::max(largest, of_block(block).largest);
  double sum = 0;
  for (int block = 0; block < blocks_; ++block)
    sum += of_block(block).sum * std::exp(of_block(block).largest - largest);
  return largest + std::log(sum);
}

Score Scorer::finish_row(const Scoring& op, int row, int thread) {
  const Kernels& kernels = machine_.kernels;
  const ScoreRequest& request = op.requests[row];
  const PackedMatrix& head = packed(*op.head);
  ThreadState& state = threads_[thread];
  const auto logprob = [normalizer = log_sum_exp(row)](float z) { return static_cast<float>(z - normalizer); };

  LargestLogits& merged = threads_.front().largest[row];
  for (size_t other = 1; other < threads_.size(); ++other) merged.merge(threads_[other].largest[row]);
  const std::span<const RankedLogit> ranked = merged.sorted();
  Score score;
  for (int i = 0; i < std::min<int>(request.alternatives, std::ssize(ranked)); ++i) {
    score.alternatives[i] = {ranked[i].token, logprob(ranked[i].z)};
  }

  Logits logits{rows_[row].all_logits, head.outputs(), op.token_ids.data};
  if (logits.z == nullptr) logits = state.order_by_token(ranked, deciding_logits(request, head.outputs()));
  const Pick pick = state.sampler.pick(kernels, logits, request);
  if (pick.best >= 0) {
    score.token = logits.token(pick.drawn);
    score.logprob = logprob(logits.z[pick.drawn]);
    score.best = logits.token(pick.best);
    score.best_logprob = logprob(logits.z[pick.best]);
  }
  if (!has_belief(request)) return score;

  float* const p = logits.z;
  const Softmax belief(kernels, logits, kernels.largest(logits.z, logits.size), request.belief_temperature, p);
  kernels.combine(p, static_cast<float>(1 / belief.sum), nullptr, 0, logits.size, p);
  score.entropy = belief.entropy();
  if (pick.best >= 0) {
    score.probability = p[pick.drawn];
    score.best_probability = p[pick.best];
  }
  if (request.soft_embedding != nullptr && !rows_[row].blends_all) {
    blend_few(head, state.by_token, p, request.soft_embedding, thread);
  }
  return score;
}

Logits Scorer::ThreadState::order_by_token(std::span<const RankedLogit> ranked, size_t count) {
  ranked = ranked.first(std::min(count, ranked.size()));
  by_token.assign(ranked.begin(), ranked.end());
  std::ranges::sort(by_token, {}, &RankedLogit::token);
  z.clear();
  tokens.clear();
  for (const RankedLogit& logit : by_token) {
    z.push_back(logit.z);
    tokens.push_back(logit.token);
  }
  return {z.data(), static_cast<int>(z.size()), tokens.data()};
}

void Scorer::blend_few(const PackedMatrix& head, std::span<const RankedLogit> logits, const float* probabilities,
                       float* out, int thread) {
  auto* weights = machine_.thread_scratch[thread].reserve<float>(head.inputs());
  std::fill_n(out, head.inputs(), 0.0F);
  for (size_t i = 0; i < logits.size(); ++i) {
    head.read_row(machine_.kernels, logits[i].index, weights);
    machine_.kernels.combine(weights, probabilities[i], out, 1, head.inputs(), out);
  }
}

// probabilities . head. A task takes some columns through the whole vocabulary, so each sum runs in token order.
void Scorer::blend_all(const Scoring& op) {
  blended_rows_.clear();
  for (size_t row = 0; row < rows_.size(); ++row) {
    if (rows_[row].blends_all) blended_rows_.push_back(static_cast<int>(row));
  }
  if (blended_rows_.empty()) return;

  const Kernels& kernels = machine_.kernels;
  const PackedMatrix& head = packed(*op.head);
  const int rows = static_cast<int>(blended_rows_.size());
  const int size = rows * kStripOutputs;
  const int squares = ceil_div(head.inputs(), kStripOutputs);
  const int tasks = std::min(squares, machine_.pool.size());
  machine_.pool.run(tasks, int64_t{rows} * head.outputs() * head.inputs(), [&](int task, int thread) {
    const int first = task * squares / tasks;
    const int count = (task + 1) * squares / tasks - first;
    auto* sums = machine_.thread_scratch[thread].reserve<float>(static_cast<size_t>(count + 1) * size);
    auto* input = reinterpret_cast<std::byte*>(sums + count * size);
    std::fill_n(sums, count * size, 0.0F);
    for (const PackedMatrix::Band& band : head.bands()) {
      for (int i = 0; i < rows; ++i) {
        float padded[kStripOutputs] = {};
        const float* probabilities = rows_[blended_rows_[i]].all_logits + band.first_output;
        for (int ahead = 0; ahead < kStripOutputs; ahead += kCacheLine / sizeof(float)) {
          __builtin_prefetch(probabilities + kStripOutputs + ahead);
        }
        std::copy_n(probabilities, band.outputs, padded);
        kernels.pack_floats(padded, kStripOutputs, i, rows, input);
      }
      for (int square = 0; square < count; ++square) {
        kernels.multiply_transposed(band.values, (first + square) * kStripOutputs, input, rows, sums + square * size);
      }
    }
    for (int square = 0; square < count; ++square) {
      const int column = (first + square) * kStripOutputs;
      for (int i = 0; i < rows; ++i) {
        std::copy_n(sums + square * size + i * kStripOutputs, std::min(kStripOutputs, head.inputs() - column),
                    op.requests[blended_rows_[i]].soft_embedding + column);
      }
    }
  });
}

}  // namespace stretto::cpu
