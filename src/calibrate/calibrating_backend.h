// A back end that quantizes a model while the model runs, so that calibration needs no code for any family.
//
// The whole calibration text goes through the model in one pass. When that pass reaches a matmul, its operand is every
// input that the matrix will see, already made by quantized layers. The matrix is rounded for those inputs, multiplied
// with them, and dropped. So only one layer's weights, activations and KV are in memory at a time.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "backend/forwarding_backend.h"
#include "calibrate/module_index.h"

namespace stretto::calibrate {

class CalibratingBackend final : public ForwardingBackend {
 public:
  // `on_rounded` is called after each matrix. An exception from it ends the pass.
  CalibratingBackend(int threads, ModuleIndex& index, std::function<void()> on_rounded);

  // What a matrix of this back end was loaded from.
  static const MatrixSource& source_of(const Matrix& matrix);

  // For each sequence of the pass, in order.
  void add_sequence(int tokens);

  std::unique_ptr<Matrix> load(const MatrixSource& source) override;
  std::unique_ptr<ExpertBank> load(std::span<const ExpertSource> experts) override;
  void embed(const Matrix& table, DeviceSpan<const Token> tokens, float scale, Rows out) override;
  void matmul(const Matmul& op) override;
  void experts(const Experts& op) override;
  void score(const Scoring& op) override;

  size_t page_layer_bytes(const AttentionShape& shape) const override;
  const AttentionPlan* plan_attention(const AttentionShape& shape, std::span<const KvSegment> segments,
                                      std::span<const KvRow> rows) override;
  void attention(const Attention& op) override;

 private:
  // No KV is needed after the pass, so all the layers of a plan use one layer's pages in turn.
  struct SharedKv {
    Buffer memory;
    const AttentionPlan* plan = nullptr;
    size_t last_writer = 0;  // By its layer_offset.
  };

  std::span<const int> sinks_of(const Rows& inputs) const;
  void round(std::span<const MatrixSource* const> sources, const Rows& inputs, std::span<const int> sinks);
  MatrixSource current(MatrixSource source) const;
  void run_matmul(const MatrixSource& source, Matmul op);
  void round_down_projection(const Experts& op, int expert, const ExpertSource& source);

  cpu::ThreadPool pool_;
  ModuleIndex& index_;
  std::function<void()> on_rounded_;
  int tokens_ = 0;
  std::vector<int> first_tokens_;
  std::deque<SharedKv> shared_kv_;
};

}  // namespace stretto::calibrate
