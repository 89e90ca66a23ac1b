// The table of the kinds of drafter.

#include <algorithm>

#include "decode/diffusion/canvas_drafter.h"
#include "decode/speculative/drafter.h"

namespace stretto {
namespace {

std::unique_ptr<Drafter> make_no_drafter(const DrafterContext& /*context*/) { return nullptr; }

// Both Qwen3.5's head and Gemma's assistant go by this name.
std::unique_ptr<Drafter> make_mtp_drafter(const DrafterContext& context) {
  const bool shares_kv = context.shared.draft_model->traits().style == DraftStyle::kSharedKv;
  return shares_kv ? make_shared_kv_drafter(context) : make_chain_drafter(context);
}

// Nemotron drafts by filling masks, and DiffusionGemma by denoising a canvas.
std::unique_ptr<Drafter> make_own_drafter(const DrafterContext& context) {
  return context.shared.target.traits().canvas_length > 0 ? make_canvas_drafter(context) : make_mask_drafter(context);
}

constexpr DrafterKind kKinds[] = {
    {DraftKind::kNone, "none", make_no_drafter},
    {DraftKind::kNgram, "ngram", make_lookup_drafter},
    {DraftKind::kSelf, "self", make_own_drafter},
    {DraftKind::kModel, "model", make_plain_drafter, true, plain_drafter_bytes},
    {DraftKind::kDflash, "dflash", make_block_drafter, true, feature_drafter_bytes},
    {DraftKind::kDflash2, "dflash2", make_block_drafter, true, feature_drafter_bytes},
    {DraftKind::kDspark, "dspark", make_block_drafter, true, feature_drafter_bytes},
    {DraftKind::kEagle3, "eagle3", make_chain_drafter, true, feature_drafter_bytes},
    {DraftKind::kMtp, "mtp", make_mtp_drafter, true, feature_drafter_bytes},
};

}  // namespace

std::span<const DrafterKind> drafter_kinds() { return kKinds; }

const DrafterKind& find_kind(DraftKind kind) { return *std::ranges::find(kKinds, kind, &DrafterKind::kind); }

std::unique_ptr<Drafter> make_drafter(const DrafterContext& context) {
  return find_kind(context.sequence.settings().speculation.kind).make(context);
}

std::string kind_name(DraftKind kind) { return std::string(kind == DraftKind::kNone ? "plain" : find_kind(kind).name); }

std::vector<std::string> available_kinds(const TargetTraits& target, const DraftModel* draft_model) {
  std::vector<std::string> names = {kind_name(DraftKind::kNgram)};
  if (target.family.drafts_itself) names.push_back(kind_name(DraftKind::kSelf));
  if (draft_model != nullptr) names.push_back(kind_name(draft_model->traits().kind));
  return names;
}

}  // namespace stretto
