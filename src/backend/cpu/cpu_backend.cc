#include "backend/cpu/cpu_backend.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>

#include "backend/cpu/attention.h"
#include "backend/cpu/delta_net.h"
#include "backend/cpu/drafting.h"
#include "backend/cpu/experts.h"
#include "backend/cpu/route.h"
#include "backend/cpu/rowwise.h"
#include "backend/cpu/scoring.h"
#include "backend/cpu/system.h"
#include "base/error.h"

namespace stretto {
namespace cpu {
namespace {

// The best of several tries, since processors differ in how many streams their prefetchers like.
double measure_read_bandwidth(Machine& machine) {
  constexpr size_t kTaskBytes = size_t{2} << 20;
  constexpr size_t kMaxBytes = size_t{2} << 30;
  constexpr int kTries = 3;
  const int tasks = std::max(1, static_cast<int>(std::min(kMaxBytes, available_memory() / 2) / kTaskBytes));
  const auto bytes = static_cast<int64_t>(tasks * kTaskBytes);
  const Buffer memory = allocate_lazily(bytes);
  machine.pool.run(tasks, bytes, [&](int task, int) { std::memset(memory.get() + task * kTaskBytes, 1, kTaskBytes); });

  double best = 0;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    for (const int streams : {1, 2, 4}) {
      const auto start = std::chrono::steady_clock::now();
      machine.pool.run(tasks, bytes, [&](int task, int) {
        machine.kernels.stream_through(memory.get() + task * kTaskBytes, kTaskBytes, streams);
      });
      const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
      best = std::max(best, static_cast<double>(bytes) / seconds.count());
    }
  }
  return best;
}

DeviceProperties describe(const Machine& machine) {
  const int threads = machine.pool.size();
  std::string_view name = machine.kernels.name;
  if (name == "AVX3") name = "AVX-512";
  if (name == "AVX3_DL") name = "AVX-512 VNNI";
  // The memory that the cache leaves is for activations and for other programs.
  return {.description = strformat("CPU ({}, {} thread{})", name, threads, threads == 1 ? "" : "s"),
          .operand = Element::kF32,
          .prefill_rows = 512,
          .mixed_prefill_rows = 32,
          .parallel = 16,
          .cache_share = 0.6,
          .host_memory = true,
          .packs_codes_tightly = true};
}

// Every op has run by the time that its call returns.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const BackendOptions& options, std::string_view simd_target)
      : machine_(options, simd_target), properties_(describe(machine_)) {}

  const DeviceProperties& properties() const override { return properties_; }

  size_t available_bytes() const override { return available_memory(); }
  Buffer allocate(size_t bytes) override { return allocate_lazily(bytes); }
  void upload(std::span<const std::byte> host, std::byte* device) override { copy(host.data(), device, host.size()); }
  void download(const std::byte* device, std::span<std::byte> host) override { copy(device, host.data(), host.size()); }
  void copy(const std::byte* from, std::byte* to, size_t bytes) override { std::copy_n(from, bytes, to); }
  void zero(std::byte* device, size_t bytes) override { std::fill_n(device, bytes, std::byte{0}); }

  std::unique_ptr<Matrix> load(const MatrixSource& source) override {
    weights_.rewind();  // Calibration loads and drops thousands of matrices, and fresh pages would have to be cleared.
    return std::make_unique<PackedMatrix>(source, machine_, weights_);
  }
  std::unique_ptr<ExpertBank> load(std::span<const ExpertSource> experts) override {
    return std::make_unique<PackedExperts>(experts, machine_, weights_);
  }

  size_t page_layer_bytes(const AttentionShape& shape) const override {
    return shape.kv_heads * machine_.head_layout(shape).bytes();
  }
  size_t delta_net_layer_bytes(const DeltaNetShape& shape) const override { return cpu::delta_net_layer_bytes(shape); }

  const std::byte* upload_input_bytes(std::span<const std::byte> host) override {
    std::byte* staged = staged_.emplace_back(staging_.take(host.size())).get();
    upload(host, staged);
    return staged;
  }

  void embed(const Matrix& table, DeviceSpan<const Token> tokens, float scale, Rows out) override {
    cpu::embed(machine_, packed(table), tokens, scores_, scale, out);
  }
  void gather(DeviceSpan<const float* const> from, Rows out) override { cpu::gather(machine_, from, out); }
  void scatter(Rows x, DeviceSpan<float* const> to, int offset) override { cpu::scatter(machine_, x, to, offset); }
  void rotary_angles(DeviceSpan<const int32_t> positions, Rows frequencies, float magnitude, Rows out) override {
    cpu::rotary_angles(machine_, positions, frequencies, magnitude, out);
  }
  void norm(const Norm& op) override { cpu::norm(machine_, op); }
  void combine(const Combine& op) override { cpu::combine(machine_, op); }
  void gate(const Gate& op) override { cpu::gate(machine_, op); }

  void matmul(const Matmul& op) override {
    if (op.x.count == 0) return;
    STRETTO_CHECK(op.x.count == op.out.count && op.x.element == Element::kF32 && op.out.element == Element::kF32);
    const MatmulTask matmul{op};
    matmuls_.run({&matmul, 1});
  }
  void route(const Route& op) override { cpu::route(machine_, op); }
  void experts(const Experts& op) override { mixer_.run(op); }

  const AttentionPlan* plan_attention(const AttentionShape& shape, std::span<const KvSegment> segments,
                                      std::span<const KvRow> rows) override {
    if (plans_in_use_ == plans_.size()) plans_.emplace_back();
    AttentionWork& work = plans_[plans_in_use_++];
    work.plan(shape, segments, rows);
    return reinterpret_cast<const AttentionPlan*>(&work);
  }
  void attention(const Attention& op) override {
    reinterpret_cast<const AttentionWork*>(op.plan)->run(machine_, op, shared_scratch_);
  }
  void move_kv(const MoveKv& op) override { cpu::move_kv(machine_, op); }
  void delta_net(const DeltaNet& op) override { cpu::delta_net(machine_, op, shared_scratch_); }

  void score(const Scoring& op) override {
    if (op.hidden.count == 0) return;
    scores_.resize(std::max<size_t>(scores_.size(), op.first_score + op.hidden.count));
    scorer_.run(op, std::span(scores_).subspan(op.first_score, op.hidden.count));
  }

  void convolve_block(const BlockConvolution& op) override { cpu::convolve_block(machine_, op); }
  void limit_logits(const LimitLogits& op) override { cpu::limit_logits(machine_, op); }
  void pick_drafts(const PickDrafts& op) override {
    scores_.resize(std::max<size_t>(scores_.size(), op.scores));
    cpu::pick_drafts(machine_, op, scores_);
  }

  void submit() override {}

  std::span<const Score> wait() override {
    finished_scores_.swap(scores_);
    abandon();
    return finished_scores_;
  }

  void abandon() noexcept override {
    scores_.clear();
    staged_.clear();
    staging_.rewind();
    plans_in_use_ = 0;
  }

  double measure_read_bandwidth() override { return cpu::measure_read_bandwidth(machine_); }

 private:
  Machine machine_;
  DeviceProperties properties_;
  Arena weights_;
  Scratch shared_scratch_;
  MatmulRunner matmuls_{machine_};
  ExpertMixer mixer_{machine_, matmuls_};
  Scorer scorer_{machine_};

  // Until `wait`.
  Arena staging_;
  std::vector<std::shared_ptr<std::byte>> staged_;
  std::deque<AttentionWork> plans_;
  size_t plans_in_use_ = 0;
  std::vector<Score> scores_;

  std::vector<Score> finished_scores_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options, std::string_view simd_target) {
  return std::make_unique<cpu::CpuBackend>(options, simd_target);
}

}  // namespace stretto
