// A source of guesses at the next tokens. A wrong guess costs time and never changes the output.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "decode/decoder.h"
#include "decode/speculative/block_policy.h"

namespace stretto {

// What a drafter may use of its request.
struct DrafterContext {
  DecodeContext shared;
  const Sequence& sequence;
  const Sampler& sampler;
  Caches& caches;

  // The share of the target's random draws that a drafter adds to its own logits.
  float noise_weight(float fallback) const { return sequence.settings().speculation.noise_weight.value_or(fallback); }

  // The positions that the target has committed.
  int committed() const { return caches.target.length(); }

  // Whether a draft model should now read all of those, drafts or not: a prefill's rows are too many to keep, and at
  // the end of a reply the prefix cache wants them.
  bool must_catch_up() const { return committed() + 1 < sequence.size() || sequence.finish_reason(); }

  // A draft model's offer. Its acceptance is tracked apart for greedy and for sampled requests.
  DraftOffer model_offer(int drafts) const { return {drafts, sequence.settings().sampling.temperature > 0 ? 1 : 0}; }
};

// In each round: `offer`, `start`, then `plan` and `take` until a plan stays empty, then `drafts`.
class Drafter {
 public:
  virtual ~Drafter() = default;

  virtual DrafterTraits traits() const = 0;

  // Before the target runs these rows, which follow its committed ones. A drafter asks here for their features.
  virtual void capture_features(std::span<Row> /*rows*/) {}

  virtual DraftOffer offer() = 0;

  // `count` may be 0, as in a prefill, where no offer comes first. A drafter may then still have rows of its own to
  // run.
  virtual void start(int count) = 0;
  virtual void plan(Plan& /*plan*/) {}
  virtual void take(std::span<const Score> /*scores*/) {}
  virtual std::span<const Token> drafts() const = 0;

  // For each draft, the drafter's estimate that it is right if those before it are. Empty if it has no such estimate.
  virtual std::span<const float> confidences() const { return {}; }

  // Other tokens that it thought of for those positions, if it has `confidences`.
  virtual std::span<const SideDraft> side_drafts() const { return {}; }

  // If it `stops_early`: after `start`, asks for one draft per plan; and after a `take`, for no more.
  virtual void want_steps() {}
  virtual void stop() {}

  // If it `gives_trees`: after `start`, asks for each draft's alternatives.
  virtual void want_alternatives() {}
  virtual std::span<const Score> alternatives() const { return {}; }

  // After a tree was verified: which of the captured rows are being committed.
  virtual void keep(std::span<const int> /*rows*/) {}

  // Once, when the reply is complete.
  virtual void finish() {}
};

// A row of the table of kinds.
struct DrafterKind {
  DraftKind kind;
  std::string_view name;  // As `draft_kind` takes it.
  std::unique_ptr<Drafter> (*make)(const DrafterContext& context);
  bool needs_model = false;  // Whether it runs the loaded draft model, which must then be of this kind.

  // As Method::extra_bytes; null if it takes nothing from the cache pool.
  size_t (*bytes)(const DecodeContext& context, int length, int chunk_rows) = nullptr;
};

std::span<const DrafterKind> drafter_kinds();
const DrafterKind& find_kind(DraftKind kind);

// The one that the sequence's settings name; null for none.
std::unique_ptr<Drafter> make_drafter(const DrafterContext& context);

// For the statistics, where having no drafter is "plain".
std::string kind_name(DraftKind kind);

// The names of those that can draft for this target.
std::vector<std::string> available_kinds(const TargetTraits& target, const DraftModel* draft_model);

// Copies what followed the last tokens where they stood earlier in the sequence, or in an earlier reply.
std::unique_ptr<Drafter> make_lookup_drafter(const DrafterContext& context);

// Copies from the request's `prediction`.
std::unique_ptr<Drafter> make_prediction_drafter(const DrafterContext& context);

// Nemotron fills a block of masks itself, with its draft LoRA.
std::unique_ptr<Drafter> make_mask_drafter(const DrafterContext& context);

// One for each DraftStyle of the loaded draft model.
std::unique_ptr<Drafter> make_block_drafter(const DrafterContext& context);
std::unique_ptr<Drafter> make_chain_drafter(const DrafterContext& context);
std::unique_ptr<Drafter> make_shared_kv_drafter(const DrafterContext& context);
std::unique_ptr<Drafter> make_plain_drafter(const DrafterContext& context);

// What the first three of those take from the cache pool, and what the last one does.
size_t feature_drafter_bytes(const DecodeContext& context, int length, int chunk_rows);
size_t plain_drafter_bytes(const DecodeContext& context, int length, int chunk_rows);

}  // namespace stretto
