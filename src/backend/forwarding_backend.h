// A back end that passes every call on to another. A subclass overrides the calls that it wants to watch or change.
#pragma once

#include <memory>
#include <span>
#include <utility>

#include "backend/backend.h"

namespace stretto {

class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(std::unique_ptr<Backend> device) : device_(std::move(device)) {}

  void matmul(const Matmul& op) override { device_->matmul(op); }
  void route(const Route& op) override { device_->route(op); }
  void experts(const Experts& op) override { device_->experts(op); }
  void score(const Scoring& op) override { device_->score(op); }
  const DeviceProperties& properties() const override { return device_->properties(); }
  size_t available_bytes() const override { return device_->available_bytes(); }
  Buffer allocate(size_t bytes) override { return device_->allocate(bytes); }
  void upload(std::span<const std::byte> host, std::byte* device) override { device_->upload(host, device); }
  void download(const std::byte* device, std::span<std::byte> host) override { device_->download(device, host); }
  void copy(const std::byte* from, std::byte* to, size_t bytes) override { device_->copy(from, to, bytes); }
  void zero(std::byte* device, size_t bytes) override { device_->zero(device, bytes); }
  std::unique_ptr<Matrix> load(const MatrixSource& source) override { return device_->load(source); }
  std::unique_ptr<ExpertBank> load(std::span<const ExpertSource> experts) override { return device_->load(experts); }
  size_t page_layer_bytes(const AttentionShape& shape) const override { return device_->page_layer_bytes(shape); }
  size_t delta_net_layer_bytes(const DeltaNetShape& shape) const override {
    return device_->delta_net_layer_bytes(shape);
  }
  const std::byte* upload_input_bytes(std::span<const std::byte> host) override {
    return device_->upload_input_bytes(host);
  }
  void embed(const Matrix& table, DeviceSpan<const Token> tokens, float scale, Rows out) override {
    device_->embed(table, tokens, scale, out);
  }
  void gather(DeviceSpan<const float* const> from, Rows out) override { device_->gather(from, out); }
  void scatter(Rows x, DeviceSpan<float* const> to, int offset) override { device_->scatter(x, to, offset); }
  void rotary_angles(DeviceSpan<const int32_t> positions, Rows frequencies, float magnitude, Rows out) override {
    device_->rotary_angles(positions, frequencies, magnitude, out);
  }
  void norm(const Norm& op) override { device_->norm(op); }
  void combine(const Combine& op) override { device_->combine(op); }
  void gate(const Gate& op) override { device_->gate(op); }
  const AttentionPlan* plan_attention(const AttentionShape& shape, std::span<const KvSegment> segments,
                                      std::span<const KvRow> rows) override {
    return device_->plan_attention(shape, segments, rows);
  }
  void attention(const Attention& op) override { device_->attention(op); }
  void move_kv(const MoveKv& op) override { device_->move_kv(op); }
  void delta_net(const DeltaNet& op) override { device_->delta_net(op); }
  void convolve_block(const BlockConvolution& op) override { device_->convolve_block(op); }
  void limit_logits(const LimitLogits& op) override { device_->limit_logits(op); }
  void pick_drafts(const PickDrafts& op) override { device_->pick_drafts(op); }
  void submit() override { device_->submit(); }
  std::span<const Score> wait() override { return device_->wait(); }
  void abandon() noexcept override { device_->abandon(); }
  double measure_read_bandwidth() override { return device_->measure_read_bandwidth(); }

 protected:
  std::unique_ptr<Backend> device_;
};

}  // namespace stretto
