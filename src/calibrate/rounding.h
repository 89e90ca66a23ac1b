// Error-compensating rounding to 4 bits: GPTQ (Frantar et al., 2022), in the form that needs one factorization and no
// inverse (LDLQ; Chee et al., 2023).
//
// What matters of a weight error e is its effect on the outputs, e H e^T, where H = X^T X comes from the matrix's
// inputs X. With H = N D N^T and N unit lower triangular, that is the sum over j of D_j (e_j + sum over i > j of e_i
// N_ij)^2. So the columns are rounded from the last to the first, each after adding the inner sum to it, and only its
// own rounding error remains in its term.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/thread_pool.h"

namespace stretto::calibrate {

// The large products run as matmuls on a CPU back end, whose results do not depend on its thread count.
struct Workers {
  Backend& cpu;
  cpu::ThreadPool& pool;
};

// Some rows of an unquantized module.
struct ModuleRows {
  std::string module;
  int first_row = 0;
  WeightView weights;
};

class CompensatedRounder {
 public:
  // `inputs` is F32, [tokens, columns], with a multiple of 64 columns. `sinks` lists the tokens that start a sequence,
  // and `module` is for messages.
  CompensatedRounder(Workers workers, const Rows& inputs, std::span<const int> sinks, const std::string& module);

  // The parts, which read those inputs, as one kAffine4 matrix.
  WeightView round(std::span<const ModuleRows> parts) const;

 private:
  class Slab;

  void sum_products(const Rows& inputs);
  void damp(std::span<const float> energies, std::span<const float> sampled_energies, int tokens);
  void factorize(const std::string& module);
  void eliminate(int row, int first, int end);

  float* factor_row(int row) const;

  Workers workers_;
  int size_;

  // The column at each position of the matrices below. Those with the largest inputs come last, so that they are
  // rounded first and all the others can make up for them.
  std::vector<int> order_;

  // [size, size]. At first the lower triangle of H; then N below the diagonal and N^T above it.
  Buffer memory_;
  Rows factor_;
  std::vector<float> pivots_;      // D.
  std::vector<float> importance_;  // D by column, scaled to a mean of 1 in each group.
};

}  // namespace stretto::calibrate
