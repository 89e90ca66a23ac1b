// A request's options, checked and with every default resolved. The option table in src/engine fills these in.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "base/token.h"
#include "models/drafters/draft_model.h"

namespace stretto {

enum class Method { kAutoregressive, kMaskedDiffusion, kCanvasDiffusion, kTurboDiffusion };

struct SamplingSettings {
  float temperature = 0;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::pair<Token, float>> logit_bias;
  uint64_t seed = 0;
  int top_logprobs = 0;

  bool operator==(const SamplingSettings&) const = default;
};

enum class DraftPolicy { kAuto, kFixed, kAdaptive };

inline constexpr int kMaxDraftBlock = 32;
inline constexpr int kMaxTreeNodes = 64;

struct SpeculationSettings {
  DraftKind kind = DraftKind::kNone;
  DraftPolicy policy = DraftPolicy::kAuto;
  int block_size = 0;            // Counts the bonus token; 0 is the drafter's own.
  std::optional<int> tree_size;  // Nodes besides the bonus token; 0 is a chain. Unset leaves it to the policy.
  std::optional<float> noise_weight;
  bool lora = true;  // For the self-draft, as is the threshold.
  float threshold = 0;

  bool operator==(const SpeculationSettings&) const = default;
};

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
  bool eos_early_stop = true;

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

struct Settings {
  Method method = Method::kAutoregressive;
  int max_tokens = 0;
  std::vector<Token> stop_tokens;
  int prefill_step_size = std::numeric_limits<int>::max();
  bool draft_frames = false;

  SamplingSettings sampling;
  SpeculationSettings speculation;
  MaskedSettings masked;
  CanvasSettings canvas;
  TurboSettings turbo;

  bool operator==(const Settings&) const = default;
};

}  // namespace stretto
