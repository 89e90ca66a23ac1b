// A checkpoint's tensors by name, and the account of which ones a model has used.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "base/error.h"
#include "checkpoint/names.h"
#include "checkpoint/tensor.h"

namespace stretto {

// `Entry` has a `shape`. The calls mean what those of Weights do.
template <class Entry>
class TensorTable {
 public:
  using Entries = std::map<std::string, Entry, std::less<>>;

  // `source` names the checkpoint in messages.
  TensorTable(Entries entries, std::string source) : entries_(std::move(entries)), source_(std::move(source)) {}

  const std::string& source() const { return source_; }
  bool has(std::string_view name) const { return entries_.contains(name); }

  bool has_prefix(std::string_view prefix) const {
    const auto first = entries_.lower_bound(prefix);
    return first != entries_.end() && first->first.starts_with(prefix);
  }

  // The tensor that holds a module's matrix.
  std::string weight_of(const std::string& module) const { return has(module) ? module : module + ".weight"; }

  const Entry& peek(const std::string& name) const {
    const auto found = entries_.find(name);
    if (found == entries_.end()) fail("{} has no tensor {}", source_, name);
    return found->second;
  }

  // These two also mark the tensor as used.
  const Entry& take(const std::string& name) { return **used_.insert(&peek(name)).first; }

  const Entry& take(const std::string& name, const Shape& shape) {
    const Entry& entry = take(name);
    if (entry.shape == shape) return entry;
    fail("{}: tensor {} has the shape {}, but config.json calls for {}", source_, name, format_shape(entry.shape),
         format_shape(shape));
  }

  void skip(const std::function<bool(std::string_view name)>& unused) {
    for (const auto& [name, entry] : entries_) {
      if (unused(name)) used_.insert(&entry);
    }
  }

  void check_all_used() const {
    constexpr size_t kNamesShown = 3;
    const size_t count = entries_.size() - used_.size();
    if (count == 0) return;
    std::vector<std::string> shown;
    for (const auto& [name, entry] : entries_) {
      if (shown.size() < kNamesShown && !used_.contains(&entry)) shown.push_back(printable(name));
    }
    if (count > shown.size()) shown.push_back(strformat("and {} more", count - shown.size()));
    fail("{} has tensors that its config.json does not call for: {}", source_, join(shown, ", "));
  }

 private:
  Entries entries_;
  std::string source_;
  std::unordered_set<const Entry*> used_;
};

}  // namespace stretto
