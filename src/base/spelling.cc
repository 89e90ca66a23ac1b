#include "base/spelling.h"

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>
#include <vector>

namespace stretto {
namespace {

constexpr size_t kLongestName = 64;
constexpr size_t kShortestPart = 4;

// Lower-case letters and digits only, so that topK, top-k and top_k are one word.
std::string fold(std::string_view name) {
  std::string folded;
  for (const unsigned char letter : name) {
    if (std::isalnum(letter)) folded += static_cast<char>(std::tolower(letter));
  }
  return folded;
}

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      diagonal = std::exchange(row[i], std::min({row[i] + 1, row[i - 1] + 1, diagonal + (letter != to[i - 1])}));
    }
  }
  return row.back();
}

std::vector<std::string> words_of(std::string_view name) {
  std::vector<std::string> words;
  for (size_t begin = 0, end = 0; begin < name.size(); begin = end + 1) {
    end = std::min(name.find_first_of("_-", begin), name.size());
    if (end > begin) words.push_back(fold(name.substr(begin, end - begin)));
  }
  return words;
}

// Whether two names differ by a whole word rather than by a slip, as min_tokens and max_tokens do.
bool swaps_a_word(std::string_view typed, std::string_view known) {
  const std::vector<std::string> ours = words_of(typed);
  const std::vector<std::string> theirs = words_of(known);
  return ours.size() == theirs.size() &&
         !std::ranges::equal(ours, theirs, [](const std::string& a, const std::string& b) {
           return b.starts_with(a) || edit_distance(a, b) <= (std::max(a.size(), b.size()) + 1) / 3;
         });
}

}  // namespace

std::string suggest_name(std::string_view word, std::span<const std::string> names) {
  if (word.size() > kLongestName) return {};
  const std::string typed = fold(word);
  const std::string* best = nullptr;
  size_t best_distance = 0;
  for (const std::string& name : names) {
    if (swaps_a_word(word, name)) continue;
    const std::string known = fold(name);
    const size_t distance = edit_distance(typed, known);
    const bool is_part = typed.size() >= kShortestPart && (known.starts_with(typed) || known.ends_with(typed));
    if ((distance <= (typed.size() + 1) / 3 || is_part) && (best == nullptr || distance < best_distance)) {
      best = &name;
      best_distance = distance;
    }
  }
  return best == nullptr ? "" : "; did you mean " + *best + "?";
}

}  // namespace stretto
