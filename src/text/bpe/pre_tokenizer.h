#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "text/bpe/pattern.h"

namespace stretto::bpe {

// Cuts text into the words within which BPE merges. tokenizer.json's pre-tokenizers are sequences of these steps.
struct PreTokenizer {
  enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

  struct Split {
    Pattern delimiter;
    Behavior behavior;
    bool invert = false;
  };
  struct ReplaceSpaces {
    std::string replacement;
  };
  struct EnsurePrefix {
    std::string prefix;
    bool only_at_start = false;
  };
  struct SpellBytes {};
  using Step = std::variant<Split, ReplaceSpaces, EnsurePrefix, SpellBytes>;

  using Visitor = std::function<void(std::string_view)>;

  // `at_start` says that nothing, not even an added token, comes before `text`.
  void for_each_word(std::string_view text, bool at_start, const Visitor& visit) const;

  std::vector<Step> steps;
};

}  // namespace stretto::bpe
