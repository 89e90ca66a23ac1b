// A source of guesses at the next tokens. A wrong guess costs time and never changes the output.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "decode/decoder.h"
#include "decode/speculative/block_policy.h"

namespace stretto {

// The rows of features that a request with a draft model holds once its prefill is over.
inline constexpr int kFeatureRows = 96;

// What a drafter may use of its request.
struct DrafterContext {
  DecodeContext shared;
  const Sequence& sequence;
  const Sampler& sampler;
  Caches& caches;

  // The share of the target's random draws that a drafter adds to its own logits.
  float noise_weight(float fallback) const { return sequence.settings().speculation.noise_weight.value_or(fallback); }
};

// In each round: `start`, then `plan` and `take` until a plan stays empty, then `drafts`.
class Drafter {
 public:
  virtual ~Drafter() = default;

  virtual DrafterTraits traits() const = 0;

  // Before the target runs these rows, which follow its committed ones. A drafter asks here for their features.
  virtual void capture_features(std::span<Row> /*rows*/) {}

  virtual DraftOffer offer() = 0;

  // `count` may be 0, and is during a prefill; a drafter may still have rows of its own to run.
  virtual void start(int count) = 0;
  virtual void plan(Plan& /*plan*/) {}
  virtual void take(std::span<const Score> /*scores*/) {}
  virtual std::span<const Token> drafts() const = 0;

  // For a drafter whose guess at one position does not depend on those before it, so that its second choices make a
  // tree. After `start`, asks for each draft's alternatives; they are empty if it has none to give.
  virtual void want_alternatives() {}
  virtual std::span<const Score> alternatives() const { return {}; }

  // After a tree was verified: which of the captured rows are being committed.
  virtual void keep(std::span<const int> /*rows*/) {}
};

// Copies what followed the last tokens where they stood earlier in the sequence.
std::unique_ptr<Drafter> make_ngram_drafter(const DrafterContext& context);

// Nemotron fills a block of masks itself, with its draft LoRA.
std::unique_ptr<Drafter> make_self_drafter(const DrafterContext& context);

// DFlash, EAGLE-3 or MTP, whichever is loaded.
std::unique_ptr<Drafter> make_model_drafter(const DrafterContext& context);

// The one that the sequence's settings name; null for none.
std::unique_ptr<Drafter> make_drafter(const DrafterContext& context);

std::string kind_name(DraftKind kind);  // "plain" for none.

// The names of those that can draft for this target.
std::vector<std::string> available_kinds(const TargetTraits& target, const DraftModel* draft_model);

}  // namespace stretto
