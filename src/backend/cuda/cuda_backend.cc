#include "backend/cuda/cuda_backend.h"

#include <cstdlib>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/experts/experts.h"
#include "backend/cuda/matmul/matmul.h"
#include "backend/cuda/ops/delta_net.h"
#include "backend/cuda/ops/drafting.h"
#include "backend/cuda/ops/row_ops.h"
#include "backend/cuda/runtime/probe.h"
#include "backend/cuda/runtime/queue.h"
#include "backend/cuda/sampling/scoring.h"
#include "base/error.h"

namespace stretto {
namespace {

class CudaBackend final : public Backend {
 public:
  // The memory that the cache leaves is for activations and logits.
  CudaBackend(cuda::Device device, bool profile)
      : properties_{.description = device.name,
                    .operand = Element::kBf16,
                    .prefill_rows = 2048,
                    .mixed_prefill_rows = 512,
                    .parallel = 256,
                    .cache_share = 0.85,
                    .asynchronous = true},
        queue_(std::move(device), profile) {}

  const DeviceProperties& properties() const override { return properties_; }

  size_t available_bytes() const override { return cuda::free_device_bytes(); }
  Buffer allocate(size_t bytes) override { return cuda::allocate_device(bytes); }
  void upload(std::span<const std::byte> host, std::byte* device) override { copy(host.data(), device, host.size()); }
  void download(const std::byte* device, std::span<std::byte> host) override { copy(device, host.data(), host.size()); }

  void copy(const std::byte* from, std::byte* to, size_t bytes) override {
    if (bytes > 0) complete(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue_.stream()), "copy memory");
  }

  void zero(std::byte* device, size_t bytes) override {
    if (bytes > 0) complete(cudaMemsetAsync(device, 0, bytes, queue_.stream()), "clear memory");
  }

  std::unique_ptr<Matrix> load(const MatrixSource& source) override { return cuda::load_matrix(queue_, source); }

  std::unique_ptr<ExpertBank> load(std::span<const ExpertSource> experts) override {
    return cuda::load_experts(queue_, experts);
  }

  size_t page_layer_bytes(const AttentionShape& shape) const override {
    return cuda::page_layer_bytes(queue_.device(), shape);
  }
  size_t delta_net_layer_bytes(const DeltaNetShape& shape) const override { return cuda::delta_net_layer_bytes(shape); }

  const std::byte* upload_input_bytes(std::span<const std::byte> host) override { return queue_.upload_input(host); }

  void embed(const Matrix& table, DeviceSpan<const Token> tokens, float scale, Rows out) override {
    cuda::embed(queue_, table, tokens, scale, out);
  }

  void gather(DeviceSpan<const float* const> from, Rows out) override { cuda::gather(queue_, from, out); }
  void scatter(Rows x, DeviceSpan<float* const> to, int offset) override { cuda::scatter(queue_, x, to, offset); }

  void rotary_angles(DeviceSpan<const int32_t> positions, Rows frequencies, float magnitude, Rows out) override {
    cuda::rotary_angles(queue_, positions, frequencies, magnitude, out);
  }

  void norm(const Norm& op) override { cuda::norm(queue_, op); }
  void combine(const Combine& op) override { cuda::combine(queue_, op); }
  void gate(const Gate& op) override { cuda::gate(queue_, op); }

  // A layer of experts is held back until it is whole, so that its ops can share launches.
  void matmul(const Matmul& op) override { route_ ? shared_.push_back(op) : cuda::matmul(queue_, op); }
  void route(const Route& op) override {
    route_ = op;
    shared_.clear();
  }
  void experts(const Experts& op) override {
    cuda::mix_experts(queue_, std::exchange(route_, std::nullopt).value(), shared_, op);
  }

  const AttentionPlan* plan_attention(const AttentionShape& shape, std::span<const KvSegment> segments,
                                      std::span<const KvRow> rows) override {
    return cuda::plan_attention(queue_, shape, segments, rows);
  }

  // No op shares a launch with the attention before it, so this is where a pass can be cut.
  void attention(const Attention& op) override {
    cuda::attention(queue_, op);
    queue_.start_early();
  }

  void move_kv(const MoveKv& op) override { cuda::move_kv(queue_, op); }
  void delta_net(const DeltaNet& op) override { cuda::delta_net(queue_, op); }
  void score(const Scoring& op) override { cuda::score(queue_, op); }
  void convolve_block(const BlockConvolution& op) override { cuda::convolve_block(queue_, op); }
  void limit_logits(const LimitLogits& op) override { cuda::limit_logits(queue_, op); }
  void pick_drafts(const PickDrafts& op) override { cuda::pick_drafts(queue_, op); }

  void submit() override { queue_.submit(); }
  std::span<const Score> wait() override { return queue_.wait(); }
  void abandon() noexcept override {
    route_.reset();
    queue_.abandon();
  }

  double measure_read_bandwidth() override { return cuda::measure_read_bandwidth(queue_.device(), queue_.stream()); }

 private:
  void complete(cudaError_t started, const char* action) {
    cuda::check(started, action);
    cuda::check(cudaStreamSynchronize(queue_.stream()), action);
  }

  DeviceProperties properties_;
  cuda::Queue queue_;
  std::optional<Route> route_;  // Until its Experts op comes.
  std::vector<Matmul> shared_;  // The matmuls since then.
};

// Whether an environment variable is set to the one value that it takes.
bool switched_on(const char* variable, std::string_view value) {
  const char* found = std::getenv(variable);
  if (found == nullptr || *found == '\0') return false;
  if (found != value) reject("{} is '{}'; expected '{}' or nothing", variable, found, value);
  return true;
}

}  // namespace

std::optional<std::string> why_cuda_is_unusable() {
  try {
    cuda::find_device(false);
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options) {
  const bool portable = switched_on("STRETTO_CUDA_KERNELS", "sm80");
  const bool profile = switched_on("STRETTO_CUDA_PROFILE", "1");
  cuda::Device device = cuda::find_device(portable);
  device.racecheck = switched_on("STRETTO_CUDA_RACECHECK", "1");
  cuda::apply_options(options, device);
  return std::make_unique<CudaBackend>(std::move(device), profile);
}

}  // namespace stretto
