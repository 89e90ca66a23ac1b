#pragma once

#include <span>
#include <vector>

#include "backend/cpu/matmul.h"
#include "backend/routing.h"

namespace stretto::cpu {

class PackedExperts final : public ExpertBank {
 public:
  struct Expert {
    PackedMatrix gate_up;
    PackedMatrix down;
  };

  PackedExperts(std::span<const ExpertSource> sources, Machine& machine, Arena& arena);

  size_t bytes() const override;
  std::span<const Expert> experts() const { return experts_; }

 private:
  std::vector<Expert> experts_;
};

// Sorts rows by expert, so that each expert's weights are read once for all its rows.
class ExpertMixer {
 public:
  ExpertMixer(Machine& machine, MatmulRunner& matmuls) : machine_(machine), matmuls_(matmuls) {}

  void run(const Experts& op);

 private:
  void sort_by_expert(const Experts& op, int experts);
  void run_round(const Experts& op);

  Machine& machine_;
  MatmulRunner& matmuls_;
  std::vector<int> first_places_;  // [experts + 1].
  std::vector<int> sorted_rows_;
  std::vector<MatmulTask> batch_;
  Scratch results_;
};

}  // namespace stretto::cpu
