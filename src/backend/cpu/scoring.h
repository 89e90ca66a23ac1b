#pragma once

#include <span>
#include <vector>

#include "backend/cpu/matrix.h"
#include "backend/cpu/sampling.h"

namespace stretto::cpu {

// Runs the head over a tile of rows, one block of the vocabulary at a time. A block leaves its share of the
// log-sum-exp and its largest logits. Only rows that need all their logits keep them.
class Scorer {
 public:
  explicit Scorer(Machine& machine) : machine_(machine), threads_(machine.pool.size()) {}

  void run(const Scoring& op, std::span<Score> scores);

 private:
  struct Row {
    int largest_wanted = 0;
    float* all_logits = nullptr;  // If kept. A dense soft embedding turns them into probabilities.
    bool blends_all = false;
  };

  struct BlockSum {
    float largest;
    float sum;  // Of exp(z - largest).
  };

  struct alignas(kCacheLine) ThreadState {
    std::vector<LargestLogits> largest;  // For each row.
    LargestLogits clusters;
    Sampler sampler;
    std::vector<RankedLogit> by_token;
    std::vector<float> z;
    std::vector<Token> tokens;

    // Fills the three lists above from the first `count` of `ranked`.
    Logits order_by_token(std::span<const RankedLogit> ranked, size_t count);
  };

  int plan_tile(const Scoring& op);
  void run_tile(const Scoring& op, std::span<Score> scores);
  void mark_shortlist(const Scoring& op, int row, int thread);
  void run_block(const Scoring& op, const PackedRows& input, int block, int thread);
  double log_sum_exp(int row) const;
  Score finish_row(const Scoring& op, int row, int thread);
  void blend_few(const PackedMatrix& head, std::span<const RankedLogit> logits, const float* probabilities, float* out,
                 int thread);
  void blend_all(const Scoring& op);

  Machine& machine_;
  std::vector<ThreadState> threads_;
  std::vector<Row> rows_;
  int blocks_ = 0;
  std::vector<BlockSum> block_sums_;  // [blocks, rows].
  std::vector<uint8_t> listed_;       // [rows, outputs], for a shortlist.
  std::vector<int> blended_rows_;
  Scratch input_;
  Scratch logits_;
};

}  // namespace stretto::cpu
