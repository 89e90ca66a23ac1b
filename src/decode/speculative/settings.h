// The settings of speculative decoding.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/drafters/draft_model.h"

namespace stretto {

enum class DraftPolicy { kAuto, kFixed, kAdaptive };

inline constexpr int kMaxDraftBlock = 64;
inline constexpr int kMaxTreeNodes = 64;

struct SpeculationSettings {
  DraftKind kind = DraftKind::kNone;
  DraftPolicy policy = DraftPolicy::kAuto;
  int block_size = 0;            // Counts the bonus token; 0 is the drafter's own.
  std::optional<int> tree_size;  // Nodes besides the bonus token; 0 is a chain. Unset leaves it to the policy.
  std::optional<float> noise_weight;
  bool lora = true;  // For the self-draft, as is the threshold.
  float threshold = 0;
  bool with_lookup = false;                              // Whether lookup competes with `kind` in every round.
  std::shared_ptr<const std::vector<Token>> prediction;  // What the client expects the reply to be; may be null.

  bool operator==(const SpeculationSettings&) const = default;
};

// The drafter as a request asked for it, before that is resolved into a kind.
struct DraftChoice {
  std::optional<DraftKind> kind;
  bool linear_speculative = false;  // By mlx-vlm's switch of that name.
  std::string prediction;           // As text, until the request is prepared.

  bool operator==(const DraftChoice&) const = default;
};

}  // namespace stretto
