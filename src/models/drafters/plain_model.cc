// An ordinary language model in the role of a drafter.

#include <algorithm>

#include "base/error.h"
#include "models/drafters/drafters.h"
#include "models/registry.h"

namespace stretto {
namespace {

class PlainModel final : public DraftModel {
 public:
  explicit PlainModel(std::unique_ptr<Target> model) : model_(std::move(model)) {
    cache_layout_ = model_->cache_layout();
    traits_ = {.kind = DraftKind::kModel,
               .style = DraftStyle::kPlain,
               .block_size = 4,
               .max_block_size = 16,
               .stops_early = true,
               .vocab_size = model_->traits().vocab_size,
               .max_context = model_->traits().max_context};
  }

  void forward(Pass& pass) override { model_->forward(pass); }

 private:
  std::unique_ptr<Target> model_;
};

}  // namespace

std::unique_ptr<DraftModel> load_plain_model(Loader& loader, const Config& config) {
  std::unique_ptr<Target> model = load_target(loader, config, /*folder=*/{});
  if (std::ranges::count(model->traits().family.methods, "autoregressive") == 0 ||
      model->traits().family.prompt_block > 1) {
    fail("the draft model cannot draft: it does not decode token by token");
  }
  loader.weights.skip([](std::string_view tensor) { return tensor.starts_with("mtp."); });
  return std::make_unique<PlainModel>(std::move(model));
}

}  // namespace stretto
