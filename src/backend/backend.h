// The op interface. Every model is written once against it.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "backend/attention.h"
#include "backend/buffer.h"
#include "backend/delta_net.h"
#include "backend/drafting.h"
#include "backend/ops.h"
#include "backend/routing.h"
#include "backend/rows.h"
#include "backend/scoring.h"

namespace stretto {

// What the layers above may know of a device.
struct DeviceProperties {
  std::string description;           // "NVIDIA H100 80GB HBM3", "CPU (AVX2, 8 threads)".
  Element operand = Element::kF32;   // The type that matmuls read.
  int prefill_rows = 0;              // The rows in a pass at which its matmuls are about as efficient as they get.
  int mixed_prefill_rows = 0;        // The rows of prefill that a decoding pass takes on for a few times its own cost.
  int parallel = 0;                  // The decoding requests beyond which a pass gives hardly more tokens a second.
  double cache_share = 0;            // How much of the memory that is free after loading the KV cache may take.
  bool asynchronous = false;         // Whether ops run while the host goes on, rather than on its threads.
  bool host_memory = false;          // Whether its buffers are the process's own memory.
  bool packs_codes_tightly = false;  // Whether it stores a quantized matrix in as few bits as its values allow.
};

// One device. Ops run in the order of their calls, but may run as late as `submit`; host memory passed to a call is
// free again when it returns. One thread at a time may use a back end.
//
// Row invariance: the bits of a row's result never depend on the other rows, their number or the thread count.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const DeviceProperties& properties() const = 0;

  // Memory. Running out of it throws an Error. These take effect at once, and only `allocate` and `upload_input` are
  // called between an op and its `wait`.

  virtual size_t available_bytes() const = 0;
  virtual Buffer allocate(size_t bytes) = 0;  // Not initialized.
  virtual void upload(std::span<const std::byte> host, std::byte* device) = 0;
  virtual void download(const std::byte* device, std::span<std::byte> host) = 0;
  virtual void copy(const std::byte* from, std::byte* to, size_t bytes) = 0;
  virtual void zero(std::byte* device, size_t bytes) = 0;
  virtual std::unique_ptr<Matrix> load(const MatrixSource& source) = 0;
  virtual std::unique_ptr<ExpertBank> load(std::span<const ExpertSource> experts) = 0;

  // Is called between passes, and does not wait for the device. Whatever is called later sees the moved KV.
  virtual void move_kv(const MoveKv& op) = 0;

  virtual size_t page_layer_bytes(const AttentionShape& shape) const = 0;      // A multiple of 256.
  virtual size_t delta_net_layer_bytes(const DeltaNetShape& shape) const = 0;  // A multiple of 256.

  // A copy of a pass's small inputs on the device, valid until `wait`.
  virtual const std::byte* upload_input_bytes(std::span<const std::byte> host) = 0;
  template <class T>
  DeviceSpan<const T> upload_input(std::span<const T> host) {
    return {reinterpret_cast<const T*>(upload_input_bytes(std::as_bytes(host))), static_cast<int>(host.size())};
  }

  // Ops. Each does nothing when given no rows.

  // out = scale * table[token], F32. A token may be a picked_token; kNoToken leaves its row alone.
  virtual void embed(const Matrix& table, DeviceSpan<const Token> tokens, float scale, Rows out) = 0;

  // out[i] = the out.width F32 values at from[i]; a null pointer leaves its row alone. `out` is any type.
  virtual void gather(DeviceSpan<const float* const> from, Rows out) = 0;

  // Writes x[i], F32, at to[i] + offset; a null pointer skips its row.
  virtual void scatter(Rows x, DeviceSpan<float* const> to, int offset) = 0;

  // out[i] = magnitude * (cos, sin) of the F32 product positions[i] * frequencies[j], for each j in turn.
  virtual void rotary_angles(DeviceSpan<const int32_t> positions, Rows frequencies, float magnitude, Rows out) = 0;

  virtual void norm(const Norm& op) = 0;
  virtual void combine(const Combine& op) = 0;
  virtual void gate(const Gate& op) = 0;
  virtual void matmul(const Matmul& op) = 0;
  virtual void route(const Route& op) = 0;
  virtual void experts(const Experts& op) = 0;
  virtual const AttentionPlan* plan_attention(const AttentionShape& shape, std::span<const KvSegment> segments,
                                              std::span<const KvRow> rows) = 0;
  virtual void attention(const Attention& op) = 0;
  virtual void delta_net(const DeltaNet& op) = 0;
  virtual void score(const Scoring& op) = 0;
  virtual void convolve_block(const BlockConvolution& op) = 0;
  virtual void limit_logits(const LimitLogits& op) = 0;
  virtual void pick_drafts(const PickDrafts& op) = 0;

  // Starts the ops so far. The host is then free for other work, but calls nothing here before `wait`.
  virtual void submit() = 0;

  // Waits for the submitted ops and returns their scores, which stay valid until the next op.
  virtual std::span<const Score> wait() = 0;

  // Forgets the ops that have not run, after an exception left a pass half queued.
  virtual void abandon() noexcept = 0;

  // For benchmarks: how fast this device reads memory that is far larger than its caches, in bytes per second.
  virtual double measure_read_bandwidth() = 0;
};

}  // namespace stretto
