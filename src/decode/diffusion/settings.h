// The settings of the diffusion methods.
#pragma once

#include <limits>
#include <optional>

namespace stretto {

enum class UnmaskRule { kNative, kFixed, kReference, kBound, kCumulativeError };

// Nemotron's diffusion mode.
struct MaskedSettings {
  int block_length = 32;
  int steps = 32;
  UnmaskRule rule = UnmaskRule::kNative;
  std::optional<float> threshold = 0.9F;  // Without one, the masks are spread evenly over the steps.
  float min_threshold = 0.45F;
  std::optional<float> scaling_factor;
  int num_to_transfer = 1;
  int max_transfer = std::numeric_limits<int>::max();
  float ar_weight = 0;

  // These chose between mlx-vlm's kernels. Here they are only echoed in the statistics.
  bool chunked_head = false;
  std::optional<bool> parity;

  float factor() const { return scaling_factor.value_or(rule == UnmaskRule::kBound ? 2 : 1); }
  bool operator==(const MaskedSettings&) const = default;
};

enum class AcceptRule { kEntropyBound, kConfidence };

// DiffusionGemma, both denoisers.
struct CanvasSettings {
  int steps = 48;
  int min_length = 64;
  int max_length = 256;
  bool full_canvas = false;
  float min_temperature = 0.4F;
  float max_temperature = 0.8F;
  float entropy_bound = 0.1F;
  int stable_steps = 1;            // The canvas is done when its best tokens held this long,
  float settled_entropy = 0.005F;  // and its mean entropy is below this.
  int frame_interval = 1;

  AcceptRule rule = AcceptRule::kEntropyBound;  // Of the standard denoiser, as is the threshold.
  float threshold = 0.9F;

  bool operator==(const CanvasSettings&) const = default;
};

// `early` before step `switch_step`, and `late` from then on.
struct SwitchedThreshold {
  float early = 0.9F;
  float late = 0.9F;
  int switch_step = 0;

  bool operator==(const SwitchedThreshold&) const = default;
};

struct TurboSettings {
  int top_k = 64;
  bool monotone = true;
  int flush_steps = std::numeric_limits<int>::max();
  AcceptRule rule = AcceptRule::kEntropyBound;
  SwitchedThreshold threshold;
  double quota = 0;
  int window = 0;
  bool eos_early_stop = true;
  bool repair = false;
  bool compact = false;
  int repeat_guard = 16;

  bool operator==(const TurboSettings&) const = default;
};

}  // namespace stretto
