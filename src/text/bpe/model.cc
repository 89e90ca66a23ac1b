#include "text/bpe/model.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <span>
#include <utility>

#include "base/error.h"
#include "text/utf8.h"

namespace stretto::bpe {

Model::Model(TokenStrings tokens, const MergeList& merges, ModelOptions options)
    : vocabulary_(std::move(tokens)),
      options_(std::move(options)),
      merges_(std::bit_ceil(merges.sizes.size() * 3 / 2 + 2)) {
  if (!options_.unk_token.empty()) unknown_ = require(options_.unk_token);
  for (int byte = 0; byte < 256; ++byte) {
    byte_tokens_[byte] = options_.byte_fallback ? vocabulary_.find(strformat("<0x{:02X}>", byte)) : kNoToken;
  }
  // A batch is resolved before any of it is inserted, which lets the cache misses in the large table overlap.
  std::array<Merge, 64> batch;
  std::string_view rest = merges.text;
  for (uint32_t rank = 0; rank < merges.sizes.size();) {
    const std::span<Merge> resolved(batch.data(), std::min(batch.size(), merges.sizes.size() - rank));
    for (Merge& merge : resolved) {
      const auto [left_size, right_size] = merges.sizes[rank];
      const std::string_view both = rest.substr(0, left_size + right_size);
      merge = {require(both.substr(0, left_size)), require(both.substr(left_size)), rank++, require(both)};
      __builtin_prefetch(&merges_[first_slot(merge.left, merge.right)]);
      rest.remove_prefix(both.size());
    }
    for (const Merge& merge : resolved) merges_[slot_of(merge.left, merge.right)] = merge;
  }
}

Token Model::require(std::string_view text) const {
  const Token token = vocabulary_.find(text);
  if (token == kNoToken) fail("the model refers to the token {:?}, which is not in its vocabulary", text.substr(0, 80));
  return token;
}

size_t Model::first_slot(Token left, Token right) const {
  const uint64_t hash = (static_cast<uint64_t>(left) * kMaxTokens + right) * 0x9E3779B97F4A7C15;
  return hash >> std::countl_zero(uint64_t{merges_.size() - 1});
}

size_t Model::slot_of(Token left, Token right) const {
  for (size_t at = first_slot(left, right);; at = (at + 1) & (merges_.size() - 1)) {
    const Merge& slot = merges_[at];
    if (slot.left == kNoToken || (slot.left == left && slot.right == right)) return at;
  }
}

bool WordEncoder::allowed(Token token) const {
  return token != kNoToken && (token >= std::ssize(forbidden_) || !forbidden_[token]);
}

void WordEncoder::add_symbol(Token token) {
  const auto index = static_cast<int32_t>(symbols_.size());
  symbols_.push_back({token, index - 1, index + 1, nullptr});
}

void WordEncoder::add_characters(std::string_view word) {
  const auto byte_token = [&](char byte) { return model_.byte_tokens_[static_cast<unsigned char>(byte)]; };
  bool after_unknown = false;
  while (!word.empty()) {
    const std::string_view character = word.substr(0, first_char(word).size);
    word.remove_prefix(character.size());
    const bool fuse = std::exchange(after_unknown, false) && model_.options_.fuse_unk;
    if (const Token token = model_.vocabulary_.find(character); token != kNoToken) {
      add_symbol(token);
    } else if (std::ranges::find(character, kNoToken, byte_token) == character.end()) {
      for (const char byte : character) add_symbol(byte_token(byte));
    } else if (model_.unknown_ != kNoToken) {
      if (!fuse) add_symbol(model_.unknown_);
      after_unknown = true;
    }
  }
}

void WordEncoder::offer_merge(int32_t left) {
  Symbol& symbol = symbols_[left];
  symbol.merge = nullptr;
  if (symbol.next == std::ssize(symbols_)) return;
  const Model::Merge& merge = model_.merges_[model_.slot_of(symbol.token, symbols_[symbol.next].token)];
  if (!allowed(merge.merged)) return;
  symbol.merge = &merge;
  queue_.push_back(uint64_t{merge.rank} << 32 | static_cast<uint32_t>(left));
  std::push_heap(queue_.begin(), queue_.end(), std::greater());
}

void WordEncoder::append(std::string_view word, std::vector<Token>& tokens) {
  if (model_.options_.ignore_merges) {
    if (const Token whole = model_.vocabulary_.find(word); allowed(whole)) return tokens.push_back(whole);
  }
  if (word.size() >= INT32_MAX) reject("the text has a word of 2 GB or more");
  symbols_.clear();
  add_characters(word);
  const auto count = static_cast<int32_t>(symbols_.size());
  for (int32_t left = 0; left < count; ++left) offer_merge(left);

  while (!queue_.empty()) {
    std::pop_heap(queue_.begin(), queue_.end(), std::greater());
    const uint64_t entry = queue_.back();
    queue_.pop_back();
    const auto left = static_cast<int32_t>(entry);
    Symbol& symbol = symbols_[left];
    if (symbol.merge == nullptr || symbol.merge->rank != entry >> 32) continue;

    Symbol& absorbed = symbols_[symbol.next];
    absorbed.merge = nullptr;
    symbol.token = symbol.merge->merged;
    symbol.next = absorbed.next;
    if (symbol.next < count) symbols_[symbol.next].previous = left;
    if (symbol.previous >= 0) offer_merge(symbol.previous);
    offer_merge(left);
  }
  for (int32_t at = 0; at < count; at = symbols_[at].next) tokens.push_back(symbols_[at].token);
}

}  // namespace stretto::bpe
