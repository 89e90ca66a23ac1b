#include "text/bpe/pre_tokenizer.h"

#include "text/bpe/characters.h"
#include "text/bpe/marks.h"

namespace stretto::bpe {
namespace {

using Behavior = PreTokenizer::Behavior;

// Whether two neighbouring spans belong to one word, given which of them are delimiters.
bool joins(Behavior behavior, bool left, bool right) {
  switch (behavior) {
    case Behavior::kMergedWithPrevious: return !left && right;
    case Behavior::kMergedWithNext: return left && !right;
    case Behavior::kContiguous: return left == right;
    default: return false;
  }
}

// Takes each piece through all the steps before the next is cut, so that no list of pieces is ever stored.
class Walk {
 public:
  Walk(const PreTokenizer& plan, const PreTokenizer::Visitor& visit)
      : plan_(plan), visit_(visit), rewritten_(plan.steps.size()) {}

  void run(size_t step, std::string_view text, bool at_start) {
    if (text.empty()) return;
    if (step == plan_.steps.size()) return visit_(text);
    rewritten_[step].clear();
    std::visit([&](const auto& chosen) { apply(chosen, step, text, at_start); }, plan_.steps[step]);
  }

 private:
  void apply(const PreTokenizer::Split& split, size_t step, std::string_view text, bool at_start) {
    ByteRange word;
    bool last_is_delimiter = false;
    const auto emit = [&] {
      if (split.behavior == Behavior::kRemoved && last_is_delimiter) return;
      run(step + 1, slice(text, word), at_start && word.begin == 0);
    };
    const auto add_span = [&](size_t end, bool is_delimiter) {
      if (end == word.end) return;
      if (!joins(split.behavior, last_is_delimiter, is_delimiter)) {
        emit();
        word.begin = word.end;
      }
      word.end = end;
      last_is_delimiter = is_delimiter;
    };
    split.delimiter.for_each_match(text, [&](ByteRange match) {
      add_span(match.begin, split.invert);
      add_span(match.end, !split.invert);
    });
    add_span(text.size(), split.invert);
    emit();
  }

  void apply(const PreTokenizer::ReplaceSpaces& spaces, size_t step, std::string_view text, bool at_start) {
    for (const char& byte : text) rewritten_[step] += byte == ' ' ? spaces.replacement : std::string_view(&byte, 1);
    run(step + 1, rewritten_[step], at_start);
  }

  void apply(const PreTokenizer::EnsurePrefix& ensure, size_t step, std::string_view text, bool at_start) {
    const bool wanted = (at_start || !ensure.only_at_start) && !text.starts_with(ensure.prefix);
    run(step + 1, wanted ? rewritten_[step].append(ensure.prefix).append(text) : text, at_start);
  }

  void apply(const PreTokenizer::SpellBytes& /*spell*/, size_t step, std::string_view text, bool at_start) {
    append_byte_level(rewritten_[step], text);
    run(step + 1, rewritten_[step], at_start);
  }

  const PreTokenizer& plan_;
  const PreTokenizer::Visitor& visit_;
  std::vector<std::string> rewritten_;  // One buffer per step.
};

}  // namespace

void PreTokenizer::for_each_word(std::string_view text, bool at_start, const Visitor& visit) const {
  Walk(*this, visit).run(0, text, at_start);
}

}  // namespace stretto::bpe
