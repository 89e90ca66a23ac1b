#include "decode/diffusion/block_diffusion.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "decode/diffusion/guide.h"
#include "decode/diffusion/open_block.h"

namespace stretto {
namespace {

// A block is emitted whole, so a new decoder on the same sequence starts the same block again. It is never shortened
// to fit the reply, since every row's result depends on all the others.
class BlockDecoder final : public Decoder {
 public:
  BlockDecoder(const DecodeContext& context, Sequence& sequence)
      : Decoder(context, sequence), settings_(sequence.settings().masked), given_(sequence) {
    if (Constraint* constraint = sampler_.constraint()) guide_.emplace(sequence, *constraint);
    start_block();
  }

  void plan(Plan& plan, int prefill_rows) override {
    if (prefilling()) {
      plan_prefill(plan, prefill_rows);
    } else {
      plan_step(plan);
    }
  }

  void take(std::span<const Score> scores) override {
    if (prefilling()) {
      commit_prefill();
      return;
    }
    caches.target.commit(tokens_to_prefill());
    sequence_.counters.denoise_passes += 1;
    sequence_.counters.head_rows += std::ssize(scores);
    block_->take(scores, steering() ? guide_->pinned() : -1, sequence_.counters);
    const bool finished = guide_ ? follow_grammar() : block_->finished() || has_final_end();
    if (sequence_.settings().draft_frames) show();
    if (finished) end_block();
  }

 private:
  bool steering() const { return guide_ && guide_->steering(); }

  void start_block() {
    const int size = settings_.block_length - sequence_.size() % settings_.block_length;
    block_.emplace(settings_, context_.target.traits(), given_, size);
    if (steering()) block_->keep_rows_in_place();
  }

  // The previous block runs in the same pass if its final tokens are not in the cache yet.
  void plan_step(Plan& plan) {
    const int position = caches.target.length();
    input_.assign(sequence_.tokens().begin() + position, sequence_.tokens().end());
    for (int row = 0; row < block_->size(); ++row) input_.push_back(block_->input(row));
    const std::span<Row> rows =
        plan.add_blocks(target_segment(), position, input_, settings_.block_length).last(block_->size());
    for (const auto& [row, forbidden] : block_->queries()) {
      ScoreRequest request = sampler_.denoising(rows[row].position, block_->step() + 1);
      request.excluded = context_.target.traits().mask_token;
      forbid(forbidden, plan, request);
      given_.restrict(row, plan, request);
      if (guide_) guide_->restrict(row, plan, request);
      plan.score(rows[row], request);
    }
  }

  // Returns whether the block is finished. Pinning a row ends its editing, so with editing the grammar waits for the
  // whole block, unless it is already steering.
  bool follow_grammar() {
    if (settings_.editing_threshold && !block_->finished() && !steering()) return false;
    const bool stale = guide_->pin(block_->picks(), [this](int row) { return !block_->is_masked(row); });
    block_->fix(guide_->pinned(), stale);
    if (steering()) block_->keep_rows_in_place();
    return guide_->has_pinned_all(block_->size());
  }

  // Whether the reply ends before the first mask, in rows that can no longer change.
  bool has_final_end() const {
    if (settings_.editing_threshold) return false;
    for (int row = 0; row < block_->size() && !block_->is_masked(row); ++row) {
      const bool stops = sequence_.settings().ends_at_stop_token && sequence_.is_stop(block_->input(row));
      if (stops || row + 1 == sequence_.remaining()) return true;
    }
    return false;
  }

  void end_block() {
    sequence_.counters.blocks += 1;
    if (guide_) guide_->end_block();
    for (const Score& score : block_->picks()) {
      if (!sequence_.emit(score)) return;
    }
    // If the last pass changed nothing, it has left the block's KV in the cache.
    if (std::ranges::equal(std::span(input_).last(block_->size()), sequence_.tokens().last(block_->size()))) {
      caches.target.commit(settings_.block_length);
    }
    start_block();
  }

  void show() {
    std::vector<DraftCell> cells(block_->size());
    for (int row = 0; row < block_->size(); ++row) cells[row] = {block_->picks()[row].token, !block_->is_masked(row)};
    sequence_.show(cells, block_->step(), std::max(block_->step(), block_->most_steps()));
  }

  const MaskedSettings& settings_;
  GivenRows given_;
  std::optional<OpenBlock> block_;
  std::vector<Token> input_;  // Of the last pass.
  std::optional<Guide> guide_;
};

void report_blocks(const Outcome& outcome, Statistics& stats) {
  const Sequence& sequence = outcome.sequence;
  const Counters& counters = sequence.counters;
  if (sequence.grammar()) stats["diffusion_steered"] = sequence.steered;
  stats["diffusion_blocks"] = counters.blocks;
  stats["diffusion_denoise_nfe"] = counters.denoise_passes;
  stats["diffusion_head_tokens"] = counters.head_rows;
  stats["diffusion_accepted_tokens"] = counters.unmasked;
  stats["diffusion_edits"] = counters.edits;
  stats["diffusion_post_steps"] = counters.post_steps;
}

}  // namespace

constinit const Method kBlockDiffusion{
    .id = "block_diffusion",
    .name = "diffusion",
    .mode = "diffusion",
    .make = [](const DecodeContext& context, Sequence& sequence) -> std::unique_ptr<Decoder> {
      return std::make_unique<BlockDecoder>(context, sequence);
    },
    .rows_per_pass =
        [](const Settings& settings, const TargetTraits&) {
          return settings.masked.block_length + head_rows(settings, settings.masked.block_length);
        },
    // The last block may reach past the end of the reply.
    .extra_bytes = [](const Settings& settings, const DecodeContext& context, int /*length*/,
                      int /*chunk_rows*/) { return context.target.cache_layout().bytes(settings.masked.block_length); },
    .report = report_blocks,
    .prefill_gives_token = false};

}  // namespace stretto
