#include "calibrate/calibrating_backend.h"

#include <algorithm>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/machine.h"
#include "base/dequantize.h"
#include "base/error.h"

namespace stretto::calibrate {
namespace {

// Matrices stay in their files until the pass reaches them.
class DeferredMatrix final : public Matrix {
 public:
  explicit DeferredMatrix(const MatrixSource& from)
      : Matrix(
            std::transform_reduce(from.parts.begin(), from.parts.end(), 0, std::plus(), std::mem_fn(&WeightView::rows)),
            from.parts.front().cols),
        source(from) {}
  size_t bytes() const override { return 0; }

  MatrixSource source;
};

struct DeferredExperts final : ExpertBank {
  explicit DeferredExperts(std::span<const ExpertSource> from) : sources(from.begin(), from.end()) {}
  size_t bytes() const override { return 0; }

  std::vector<ExpertSource> sources;
};

Rows rows_in(std::vector<float>& values, int width) {
  return {reinterpret_cast<std::byte*>(values.data()), static_cast<int>(values.size() / width), width, width};
}

}  // namespace

CalibratingBackend::CalibratingBackend(int threads, ModuleIndex& index, std::function<void()> on_rounded)
    : ForwardingBackend(make_cpu_backend({.threads = threads, .quantized_weights = true})),
      pool_(cpu::thread_count(threads)),
      index_(index),
      on_rounded_(std::move(on_rounded)) {}

const MatrixSource& CalibratingBackend::source_of(const Matrix& matrix) {
  return static_cast<const DeferredMatrix&>(matrix).source;
}

std::unique_ptr<Matrix> CalibratingBackend::load(const MatrixSource& source) {
  return std::make_unique<DeferredMatrix>(source);
}

std::unique_ptr<ExpertBank> CalibratingBackend::load(std::span<const ExpertSource> experts) {
  return std::make_unique<DeferredExperts>(experts);
}

void CalibratingBackend::add_sequence(int tokens) {
  first_tokens_.push_back(tokens_);
  tokens_ += tokens;
}

std::span<const int> CalibratingBackend::sinks_of(const Rows& inputs) const {
  return inputs.count == tokens_ ? first_tokens_ : std::span<const int>();
}

// Rounds whatever parts of the sources still wait for it. They all read `inputs`, and so share one factorization.
void CalibratingBackend::round(std::span<const MatrixSource* const> sources, const Rows& inputs,
                               std::span<const int> sinks) {
  std::vector<ModuleRows> parts;
  for (const MatrixSource* source : sources) {
    for (const auto* views : {&source->parts, &source->gate_parts}) {
      for (const WeightView& view : *views) {
        if (std::optional<ModuleRows> part = index_.pending(view)) parts.push_back(*std::move(part));
      }
    }
  }
  if (parts.empty()) return;
  const WeightView rounded = CompensatedRounder({*device_, pool_}, inputs, sinks, parts.front().module).round(parts);
  int row = 0;
  for (const ModuleRows& part : parts) {
    index_.record(part, rounded.row_range(row, part.weights.rows));
    row += part.weights.rows;
  }
  index_.release_pages();
  on_rounded_();
}

MatrixSource CalibratingBackend::current(MatrixSource source) const {
  for (auto* views : {&source.parts, &source.gate_parts}) {
    for (WeightView& view : *views) view = index_.current(view);
  }
  return source;
}

void CalibratingBackend::run_matmul(const MatrixSource& source, Matmul op) {
  const std::unique_ptr<Matrix> matrix = device_->load(current(source));
  op.weights = matrix.get();
  device_->matmul(op);
}

void CalibratingBackend::embed(const Matrix& table, DeviceSpan<const Token> tokens, float scale, Rows out) {
  const MatrixSource& source = source_of(table);
  STRETTO_CHECK(source.parts.size() == 1);
  for (int row = 0; row < out.count; ++row) {
    if (tokens.data[row] == kNoToken) continue;
    const std::span values(cpu::row_of(out, row), out.width);
    dequantize_row(source.parts.front(), tokens.data[row], values);
    for (float& value : values) value *= scale;
  }
}

void CalibratingBackend::matmul(const Matmul& op) {
  if (op.x.count == 0) return;
  const MatrixSource* source = &source_of(*op.weights);
  round({&source, 1}, op.x, sinks_of(op.x));
  run_matmul(*source, op);
}

// An expert that no token chose is left to be rounded to the nearest level.
void CalibratingBackend::round_down_projection(const Experts& op, int expert, const ExpertSource& source) {
  std::vector<float> x;
  std::vector<int> sinks;
  for (int choice = 0; choice < op.x.count * op.top_k; ++choice) {
    if (op.choices[choice].expert != expert) continue;
    const int token = choice / op.top_k;
    if (std::ranges::binary_search(sinks_of(op.x), token)) sinks.push_back(static_cast<int>(x.size() / op.x.width));
    x.insert(x.end(), cpu::row_of(op.x, token), cpu::row_of(op.x, token) + op.x.width);
  }
  if (x.empty()) return;
  const MatrixSource* down = &source.down;
  const int width = down->parts.front().cols;
  std::vector<float> inner(x.size() / op.x.width * width);
  run_matmul(source.gate_up, {.x = rows_in(x, op.x.width), .out = rows_in(inner, width)});
  round({&down, 1}, rows_in(inner, width), sinks);
}

// One expert sees too few tokens to estimate the correlations of so many columns, so the gate and up projections are
// rounded for the inputs of the whole layer.
void CalibratingBackend::experts(const Experts& op) {
  if (op.x.count == 0) return;
  std::vector<ExpertSource> sources = static_cast<const DeferredExperts&>(*op.bank).sources;
  std::vector<const MatrixSource*> gate_ups(sources.size());
  std::ranges::transform(sources, gate_ups.begin(), [](const ExpertSource& source) { return &source.gate_up; });
  round(gate_ups, op.x, sinks_of(op.x));
  for (int expert = 0; expert < std::ssize(sources); ++expert) {
    ExpertSource& source = sources[expert];
    round_down_projection(op, expert, source);
    source = {current(source.gate_up), current(source.down)};
  }
  const std::unique_ptr<ExpertBank> bank = device_->load(sources);
  Experts rounded = op;
  rounded.bank = bank.get();
  device_->experts(rounded);
}

// The pass asks for no scores, and the head is not on the device.
void CalibratingBackend::score(const Scoring& op) { STRETTO_CHECK(op.hidden.count == 0); }

// The model's own pages stay unused, so they are as small as they may be.
size_t CalibratingBackend::page_layer_bytes(const AttentionShape& /*shape*/) const { return cpu::kAlignment; }

const AttentionPlan* CalibratingBackend::plan_attention(const AttentionShape& shape,
                                                        std::span<const KvSegment> segments,
                                                        std::span<const KvRow> rows) {
  size_t page_count = 0;
  for (const KvSegment& segment : segments) page_count += segment.pages.size();
  const size_t page_bytes = device_->page_layer_bytes(shape);
  SharedKv& kv = shared_kv_.emplace_back();
  kv.memory = device_->allocate(page_count * page_bytes);
  std::vector<std::byte*> pages(page_count);
  for (size_t page = 0; page < page_count; ++page) pages[page] = kv.memory.get() + page * page_bytes;

  std::vector<KvSegment> shared(segments.begin(), segments.end());
  std::span<std::byte* const> rest = pages;
  for (KvSegment& segment : shared) {
    segment.pages = rest.first(segment.pages.size());
    rest = rest.subspan(segment.pages.size());
  }
  return kv.plan = device_->plan_attention(shape, shared, rows);
}

void CalibratingBackend::attention(const Attention& op) {
  SharedKv& kv = *std::ranges::find(shared_kv_, op.plan, &SharedKv::plan);
  if (op.k) kv.last_writer = op.layer_offset;
  STRETTO_CHECK(op.layer_offset == kv.last_writer);  // A layer without KV of its own reads that of the last that has.
  Attention shared = op;
  shared.layer_offset = 0;
  device_->attention(shared);
}

}  // namespace stretto::calibrate
