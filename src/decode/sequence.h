// A request as the decoders see it. It outlives them: after a preemption a new decoder carries on from its tokens.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/scoring.h"
#include "cache/prefix_cache.h"
#include "decode/settings.h"
#include "image/image.h"
#include "stretto/result.h"

namespace stretto {

struct Grammar;

struct Prompt {
  std::vector<Token> tokens;
  std::vector<ImageKey> image_keys;
  std::vector<Image> images;               // One for each key, resized for the tower.
  std::shared_ptr<const Grammar> grammar;  // Of the reply; null if that is free.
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
  virtual void on_frame(std::span<const DraftCell> cells, int step, int total_steps) = 0;
};

struct Counters {
  int64_t passes = 0;  // Of the target, prefill included.
  int64_t decode_passes = 0;

  int64_t draft_rounds = 0;
  int64_t drafted = 0;
  int64_t drafts_accepted = 0;  // Before any cut at a stop token.

  int64_t blocks = 0;  // Or canvases.
  int64_t denoise_passes = 0;
  int64_t commit_passes = 0;
  int64_t blend_passes = 0;
  int64_t forced_steps = 0;  // Those that accepted every masked row without asking the sampler.
  int64_t unmasked = 0;
  int64_t canvas_tokens = 0;
  int64_t layer_rows = 0;  // Over all denoising steps, as are the rows scored.
  int64_t head_rows = 0;
  bool steered = false;  // Whether the grammar had to correct a block; see Guide.
};

class Sequence {
 public:
  Sequence(Settings settings, Prompt prompt, Listener& listener);

  const Settings& settings() const { return settings_; }
  std::span<const Token> tokens() const { return tokens_; }  // The prompt, then the reply.
  int size() const { return static_cast<int>(tokens_.size()); }
  int prompt_size() const { return prompt_size_; }
  int remaining() const { return settings_.max_tokens - (size() - prompt_size_); }
  PrefixKey key() const { return {tokens_, image_keys_}; }
  const Image& image(size_t index) const { return images_[index]; }
  const std::shared_ptr<const Grammar>& grammar() const { return grammar_; }
  bool is_stop(Token token) const;

  // Appends score.token to the reply, and tells whether more are wanted.
  bool emit(const Score& score);
  void show(std::span<const DraftCell> cells, int step, int total_steps) {
    listener_.on_frame(cells, step, total_steps);
  }
  const std::optional<FinishReason>& finish_reason() const { return finish_reason_; }

  Counters counters;

 private:
  bool repeats_too_often() const;

  Settings settings_;
  std::vector<Token> tokens_;
  int prompt_size_;
  std::vector<ImageKey> image_keys_;
  std::vector<Image> images_;
  std::shared_ptr<const Grammar> grammar_;
  Listener& listener_;
  std::optional<FinishReason> finish_reason_;
};

}  // namespace stretto
