#include "text/bpe/added_tokens.h"

#include <algorithm>
#include <array>
#include <utility>

#include "text/bpe/characters.h"
#include "text/bpe/marks.h"
#include "text/utf8.h"

namespace stretto::bpe {
namespace {

constexpr auto kHtmlTags = std::to_array<std::string_view>(
    {"a",     "b",  "bbox",  "blockquote", "body",  "br",    "caption", "code",   "div",  "em",  "footer",
     "h1",    "h2", "h3",    "h4",         "h5",    "h6",    "head",    "hr",     "html", "i",   "iframe",
     "img",   "li", "ol",    "p",          "pre",   "s",     "span",    "strong", "sub",  "sup", "table",
     "tbody", "td", "tfoot", "th",         "thead", "title", "tr",      "u",      "ul"});

bool inside_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_word_char(last_char(before).code_point)) ||
         (!after.empty() && is_word_char(first_char(after).code_point));
}

}  // namespace

bool AddedToken::is_control() const {
  if (special) return true;
  // Normalization may have put a word marker in front.
  const size_t open = content.find_first_of("<[");
  if (open == std::string::npos || content.back() != (content[open] == '<' ? '>' : ']')) return false;
  std::string_view name = slice(content, {open + 1, content.size() - 1});
  if (name.starts_with('/')) name.remove_prefix(1);
  return !name.empty() && std::ranges::find(kHtmlTags, name) == kHtmlTags.end();
}

AddedTokenFinder::AddedTokenFinder(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::erase_if(tokens_, [](const AddedToken& token) { return token.content.empty(); });
  std::ranges::stable_sort(tokens_, {}, &AddedToken::content);
  for (const AddedToken& token : tokens_) first_bytes_.set(static_cast<unsigned char>(token.content[0]));
}

const AddedToken* AddedTokenFinder::longest_at(const MarkedText& text, size_t at) const {
  const AddedToken* longest = nullptr;
  std::span<const AddedToken> candidates = tokens_;  // Those that are longer than `size` bytes and match that far.
  for (size_t size = 0; !candidates.empty() && at + size < text.text.size();) {
    const auto byte_of = [size](const AddedToken& token) { return static_cast<unsigned char>(token.content[size]); };
    const auto byte = static_cast<unsigned char>(text.text[at + size]);
    candidates = {std::ranges::lower_bound(candidates, byte, {}, byte_of),
                  std::ranges::upper_bound(candidates, byte, {}, byte_of)};
    for (++size; !candidates.empty() && candidates[0].content.size() == size; candidates = candidates.subspan(1)) {
      const AddedToken& token = candidates.front();
      if (marks_touching(text.untrusted, {at, at + size}).empty() || !token.is_control()) longest = &token;
    }
  }
  return longest;
}

std::vector<Stretch> AddedTokenFinder::split(const MarkedText& text) const {
  const std::string_view all = text.text;
  std::vector<Stretch> stretches;
  size_t begin = 0;
  for (size_t at = 0; at < all.size();) {
    const AddedToken* token = first_bytes_[static_cast<unsigned char>(all[at])] ? longest_at(text, at) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    ByteRange before = {begin, at};
    at += token->content.size();
    if (token->single_word && inside_word(all.substr(0, before.end), all.substr(at))) continue;
    if (token->lstrip) before.end -= trailing_space_size(slice(all, before));
    if (token->rstrip) at += leading_space_size(all.substr(at));
    stretches.push_back({before, token->id});
    begin = at;
  }
  stretches.push_back({{begin, all.size()}, kNoToken});
  return stretches;
}

}  // namespace stretto::bpe
