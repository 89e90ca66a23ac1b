// A request as the decoders see it. It outlives them: after a preemption a new decoder carries on from its tokens.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/scoring.h"
#include "cache/prefix_cache.h"
#include "decode/diffusion/counters.h"
#include "decode/settings.h"
#include "decode/speculative/counters.h"
#include "image/image.h"
#include "stretto/result.h"

namespace stretto {

struct Grammar;

struct Prompt {
  std::vector<Token> tokens;
  std::vector<ImageKey> image_keys;
  std::vector<std::shared_ptr<const Image>> images;  // One for each key, resized for the tower.
  uint64_t cache_salt = 0;                           // Requests share cached work only if their salts are equal.
  std::shared_ptr<const Grammar> grammar;            // Of the reply; null if that is free.
};

// A token that is not final. It is kNoToken where the model has no guess yet.
struct DraftCell {
  Token token = kNoToken;
  bool settled = false;
};

// Where a sequence's tokens go.
class Listener {
 public:
  virtual ~Listener() = default;

  // A token that is not `shown` ends the reply, and adds no text. Returns false if the reply must stop here.
  virtual bool on_token(const Score& score, bool shown) = 0;
  virtual void on_prompt_score(const Score& /*score*/) {}  // For each token of the prompt after the first, in order.
  virtual void on_frame(std::span<const DraftCell> cells, int step, int total_steps) = 0;
};

// These only feed the statistics: no token depends on one.
struct Counters : DraftCounters, DiffusionCounters {
  int64_t passes = 0;  // Of the target, prefill included.
  int64_t decode_passes = 0;
};

class Sequence {
 public:
  Sequence(Settings settings, Prompt prompt, Listener& listener);

  const Settings& settings() const { return settings_; }
  std::span<const Token> tokens() const { return tokens_; }  // The prompt, then the reply.
  int size() const { return static_cast<int>(tokens_.size()); }
  int prompt_size() const { return prompt_size_; }
  int remaining() const { return settings_.max_tokens - (size() - prompt_size_); }
  PrefixKey key() const { return {tokens_, image_keys_, cache_salt_}; }
  const Image& image(size_t index) const { return *images_[index]; }
  const std::shared_ptr<const Grammar>& grammar() const { return grammar_; }
  bool is_stop(Token token) const;

  // Appends score.token to the reply, and tells whether more are wanted. With a `repeat_guard`, that many equal tokens
  // in a row end the reply.
  bool emit(const Score& score, int repeat_guard = 0);

  // The positions from which the next token of the prompt is still to be scored are [scored, end).
  int prompt_scored() const { return prompt_scored_; }
  int prompt_scoring_end() const { return settings_.prompt_logprobs ? prompt_size_ - 1 : 0; }
  void report_prompt_score(const Score& score);

  void show(std::span<const DraftCell> cells, int step, int total_steps) {
    listener_.on_frame(cells, step, total_steps);
  }
  const std::optional<FinishReason>& finish_reason() const { return finish_reason_; }

  Counters counters;

  // Whether the grammar has had to correct a block of the reply. A new decoder then goes on correcting as the last did.
  bool steered = false;

 private:
  bool ends_in_repeats(int count) const;

  Settings settings_;
  std::vector<Token> tokens_;
  int prompt_size_;
  int prompt_scored_ = 0;
  std::vector<ImageKey> image_keys_;
  std::vector<std::shared_ptr<const Image>> images_;
  uint64_t cache_salt_;
  std::shared_ptr<const Grammar> grammar_;
  Listener& listener_;
  std::optional<FinishReason> finish_reason_;
};

}  // namespace stretto
