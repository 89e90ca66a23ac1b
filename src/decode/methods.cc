// The method table.

#include <algorithm>
#include <array>

#include "base/error.h"
#include "decode/diffusion/block_diffusion.h"
#include "decode/diffusion/canvas_diffusion.h"
#include "decode/diffusion/masked_diffusion.h"
#include "decode/method.h"
#include "decode/speculative/speculation.h"

namespace stretto {
namespace {

constexpr std::array kMethods = {&kAutoregressive, &kMaskedDiffusion, &kCanvasDiffusion, &kTurboDiffusion,
                                 &kBlockDiffusion};

}  // namespace

const Method& default_method() { return *kMethods.front(); }

const Method& find_method(std::string_view id) {
  const auto found = std::ranges::find(kMethods, id, &Method::id);
  STRETTO_CHECK(found != kMethods.end());
  return **found;
}

std::vector<std::string> method_names(const Target& target, const DraftModel* draft_model) {
  std::vector<std::string> names;
  for (const std::string_view id : target.traits().family.methods) {
    const Method& method = find_method(id);
    names.emplace_back(method.name);
    if (method.more_names == nullptr) continue;
    for (std::string& name : method.more_names(target.traits(), draft_model)) names.push_back(std::move(name));
  }
  return names;
}

}  // namespace stretto
