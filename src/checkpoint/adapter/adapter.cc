#include "checkpoint/adapter/adapter.h"

#include <map>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/adapter/adapter_file.h"
#include "checkpoint/adapter/merge.h"
#include "checkpoint/config.h"
#include "checkpoint/file.h"
#include "checkpoint/forwarding_weights.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

constexpr std::string_view kEmbedding = "embed_tokens";
constexpr std::string_view kHead = "lm_head";

class AdaptedWeights final : public ForwardingWeights {
 public:
  AdaptedWeights(std::unique_ptr<Weights> base, AdapterFile adapter)
      : ForwardingWeights(std::move(base)), adapter_(std::move(adapter)) {
    for (const auto& [module, update] : adapter_.updates) unused_[module + ".weight"] = update.name;
    for (const auto& [tensor, replacement] : adapter_.replacements) unused_[tensor] = replacement.name;
    unties_head_ = changes(kHead) || (changes(kEmbedding) && !adapter_.head_follows_embedding);
  }

  // An adapter that changes only one of two tied matrices, or each in its own way, gives the model a head of its own.
  bool has_prefix(std::string_view prefix) const override {
    return source().has_prefix(prefix) ||
           (unties_head_ && common_name(prefix) == "lm_head." && source().has_prefix(/*prefix=*/""));
  }

  WeightView matrix(const std::string& module, int rows, int cols) override {
    const std::string_view name = common_name(module);
    const bool tied = name == kHead && embedding_ && !source().has_prefix(module + ".");
    WeightView view = tied ? *embedding_ : source().matrix(module, rows, cols);
    if (name == kEmbedding && unties_head_) embedding_ = view;
    if (const Tensor* whole = replacement(module + ".weight", {rows, cols})) view = plain_view(*whole).value_or(view);
    return updated(module, view, 1);
  }

  WeightView stack(const std::string& module, int count, int rows, int cols) override {
    return updated(module, source().stack(module, count, rows, cols), count);
  }

  std::vector<float> floats(const std::string& tensor, const Shape& shape) override {
    std::vector<float> values = source().floats(tensor, shape);
    const Tensor* whole = replacement(tensor, shape);
    return whole != nullptr ? read_floats(*whole) : values;
  }

  void skip(const std::function<bool(std::string_view tensor)>& unused) override {
    source().skip([&](std::string_view tensor) {
      if (!unused(tensor)) return false;
      unused_.erase(std::string(common_name(tensor)));
      return true;
    });
  }

  void check_all_used() const override {
    source().check_all_used();
    if (unused_.empty() || !source().has_prefix(/*prefix=*/""))
      return;  // Before a download, the names are only guessed.
    fail("the adapter does not fit the model: {} of the modules that it changes are missing, such as {}",
         unused_.size(), printable(unused_.begin()->second));
  }

 private:
  bool changes(std::string_view module) const {
    return adapter_.updates.contains(module) || adapter_.replacements.contains(std::string(module) + ".weight");
  }

  const Tensor* replacement(std::string_view tensor, const Shape& shape) {
    const auto found = adapter_.replacements.find(common_name(tensor));
    if (found == adapter_.replacements.end()) return nullptr;
    const auto& [name, whole] = found->second;
    if (whole.shape != shape) {
      fail("the adapter does not fit the model: its {} has the shape {}, and the model's {}", printable(name),
           format_shape(whole.shape), format_shape(shape));
    }
    unused_.erase(found->first);
    return &whole;
  }

  WeightView updated(std::string_view module, const WeightView& view, int count) {
    const auto found = adapter_.updates.find(common_name(module));
    if (found == adapter_.updates.end()) return view;
    unused_.erase(found->first + ".weight");
    return merge_lora(view, count, found->second);
  }

  AdapterFile adapter_;
  std::map<std::string, std::string> unused_;  // From the common name of a changed tensor to the adapter's.
  bool unties_head_ = false;
  std::optional<WeightView> embedding_;  // The base model's, from which such a head starts.
};

}  // namespace

std::unique_ptr<Weights> merge_adapter(std::unique_ptr<Weights> base, const std::filesystem::path& folder) {
  return std::make_unique<AdaptedWeights>(std::move(base), AdapterFile::open(folder));
}

std::optional<std::string> base_model_of(const Checkpoint& checkpoint) {
  if (checkpoint.weight_bytes > 0 || !is_file(checkpoint.folder / kAdapterConfig)) return std::nullopt;
  const Config config = Config::load(checkpoint.folder / kAdapterConfig);
  std::string base = config.get("base_model_name_or_path", config.get<std::string>("model", ""));
  if (base.empty()) {
    fail("{} is an adapter that does not name its base model; give that as the model, and this with --adapter",
         checkpoint.name);
  }
  return base;
}

void warn_of_unused_adapter(const Checkpoint& model) {
  if (!is_file(model.folder / kAdapterConfig)) return;
  warn_once(strformat("{} also holds an adapter, which is not used; to merge it, name it with --adapter", model.name));
}

}  // namespace stretto
