#include "backend/cpu/matmul.h"

#include <algorithm>

#include "base/error.h"

namespace stretto::cpu {
namespace {

// Rows are cut finer than kMaxMatmulRows where a narrow matrix would leave threads idle.
int row_blocks(int rows, int bands, int threads) {
  constexpr int kTasksPerThread = 3;
  return std::max(ceil_div(rows, kMaxMatmulRows), std::min(rows / kMaxTileRows, kTasksPerThread * threads / bands));
}

}  // namespace

void MatmulRunner::run(std::span<const MatmulTask> matmuls) {
  blocks_.clear();
  int packing_tasks = 0;
  int band_tasks = 0;
  size_t input_bytes = 0;
  int64_t work = 0;
  for (const MatmulTask& matmul : matmuls) {
    const PackedMatrix& matrix = packed(*matmul.op.weights);
    STRETTO_CHECK(matmul.op.x.width == matrix.inputs() && matmul.op.out.width == matrix.outputs());
    const int rows = matmul.op.out.count;
    const int bands = static_cast<int>(matrix.bands().size());
    const int threads = machine_.pool.size() / static_cast<int>(matmuls.size());
    for (int first = 0, left = row_blocks(rows, bands, threads); left > 0; --left) {
      const int count = (rows - first) / left;
      blocks_.push_back({&matmul, first, packing_tasks, band_tasks, input_bytes, {count}});
      first += count;
      packing_tasks += count;
      band_tasks += bands;
      input_bytes += matrix.input_bytes(count);
    }
    work += int64_t{matrix.outputs()} * matrix.inputs() * rows / 4;
  }
  auto* inputs = inputs_.reserve<std::byte>(input_bytes);
  for (Block& block : blocks_) {
    block.input = packed(*block.matmul->op.weights).place_input(block.input.count, inputs + block.input_offset);
  }

  const auto block_of = [&](int task, int Block::*first_task) -> const Block& {
    return *std::prev(std::ranges::upper_bound(blocks_, task, {}, first_task));
  };
  // The rows of a register tile share cache lines, so a few rows are packed faster by one thread.
  const auto packing_work = static_cast<int64_t>(packing_tasks > kMaxTileRows ? input_bytes / 2 : 0);
  machine_.pool.run(packing_tasks, packing_work, [&](int task, int) {
    const Block& block = block_of(task, &Block::first_packing_task);
    const auto& [op, x_rows] = *block.matmul;
    const int row = task - block.first_packing_task;
    const int source = x_rows != nullptr ? x_rows[block.first_row + row] : block.first_row + row;
    packed(*op.weights).pack_row(machine_.kernels, row_of(op.x, source), row, block.input);
  });
  machine_.pool.run(band_tasks, work, [&](int task, int thread) {
    const Block& block = block_of(task, &Block::first_band_task);
    multiply_band(block, task - block.first_band_task, thread);
  });
}

void MatmulRunner::multiply_band(const Block& block, int band_index, int thread) {
  const Matmul& op = block.matmul->op;
  const PackedMatrix& matrix = packed(*op.weights);
  const PackedMatrix::Band& band = matrix.bands()[band_index];
  const int size = block.input.count * kStripOutputs;
  auto* sums = machine_.thread_scratch[thread].reserve<float>(2 * size);
  matrix.multiply(machine_.kernels, band, block.input, sums, sums + size);
  for (int row = 0; row < block.input.count; ++row) {
    float* out = row_of(op.out, block.first_row + row) + band.first_output;
    machine_.kernels.combine(sums + row * kStripOutputs, op.scale, op.accumulate ? out : nullptr, 1, band.outputs, out);
  }
}

}  // namespace stretto::cpu
