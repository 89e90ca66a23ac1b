// The kinds of drafter.

#include <array>

#include "decode/speculative/drafter.h"

namespace stretto {

std::unique_ptr<Drafter> make_drafter(const DrafterContext& context) {
  switch (context.sequence.settings().speculation.kind) {
    case DraftKind::kNone: return nullptr;
    case DraftKind::kNgram: return make_ngram_drafter(context);
    case DraftKind::kSelf: return make_self_drafter(context);
    default: return make_model_drafter(context);
  }
}

std::string kind_name(DraftKind kind) {
  constexpr std::array kNames = {"plain", "ngram", "self", "dflash", "eagle3", "mtp"};
  return kNames[static_cast<size_t>(kind)];
}

std::vector<std::string> available_kinds(const TargetTraits& target, const DraftModel* draft_model) {
  std::vector<std::string> names = {kind_name(DraftKind::kNgram)};
  if (target.family.drafts_itself) names.push_back(kind_name(DraftKind::kSelf));
  if (draft_model != nullptr) names.push_back(kind_name(draft_model->traits().kind));
  return names;
}

}  // namespace stretto
