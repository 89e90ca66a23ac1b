// The settings of the diffusion methods.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "base/token.h"

namespace stretto {

// What a request says about one position of its reply.
enum class GivenKind : uint8_t {
  kHole,    // The model fills it.
  kPinned,  // The reply has exactly this token here.
  kSeeded,  // The model starts from this token, and may change it.
};

struct GivenRow {
  GivenKind kind = GivenKind::kHole;
  Token token = kNoToken;

  bool operator==(const GivenRow&) const = default;
};

// An item of the option `canvas`, before its text is tokenized.
struct CanvasPart {
  GivenKind kind = GivenKind::kHole;
  std::string text;
  std::vector<Token> tokens;
  int hole_rows = 0;

  bool operator==(const CanvasPart&) const = default;
};

// The text that a request gives of its reply, as it was written. Preparing the request turns it into GivenRows.
struct CanvasInput {
  std::vector<CanvasPart> parts;
  std::string suffix;

  // The same as transformers and vLLM take it: seeded tokens, and the positions among them that are pinned.
  std::vector<Token> seed;
  std::vector<int> pinned;
  bool read_only = false;  // The reply ends with the first canvas.

  bool operator==(const CanvasInput&) const = default;
};

enum class UnmaskRule { kNative, kFixed, kReference, kBound, kCumulativeError };

// The methods that fill masks: Nemotron's diffusion mode, and the block diffusion of LLaDA2 and SDAR.
struct MaskedSettings {
  int block_length = 32;
  int steps = 32;
  std::optional<float> threshold = 0.9F;  // Without one, the masks are spread evenly over the steps.

  // Block diffusion only.
  std::optional<float> editing_threshold;  // Without one, a filled row is final.
  int max_post_steps = 16;                 // The most passes over a block once its masks are filled.

  // Nemotron only.
  UnmaskRule rule = UnmaskRule::kNative;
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

  // The standard denoiser only.
  AcceptRule rule = AcceptRule::kEntropyBound;
  float threshold = 0.9F;
  int repeat_guard = 0;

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
