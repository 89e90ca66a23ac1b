// Flat tables of tokens: a few allocations for a quarter of a million entries.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace stretto::bpe {

inline constexpr Token kMaxTokens = 1 << 22;
inline constexpr size_t kMaxTokenBytes = 1 << 12;

// A string for each id; empty where none was set.
class TokenStrings {
 public:
  void set(Token token, std::string_view text);

  std::string_view operator[](Token token) const {
    if (token < 0 || token >= size()) return {};
    return {bytes_.data() + places_[token].offset, places_[token].size};
  }

  Token size() const { return static_cast<Token>(places_.size()); }

 private:
  struct Place {
    uint32_t offset = 0;
    uint32_t size = 0;
  };

  std::string bytes_;
  std::vector<Place> places_;
};

// The same, searchable by text.
class Vocabulary {
 public:
  explicit Vocabulary(TokenStrings texts);

  Token find(std::string_view text) const;  // kNoToken if absent.
  const TokenStrings& texts() const { return texts_; }

 private:
  struct Slot {
    uint32_t hash = 0;
    Token token = kNoToken;
  };

  size_t slot_of(std::string_view text, uint32_t hash) const;

  TokenStrings texts_;
  std::vector<Slot> slots_;  // Open addressing; a power of two, at most half full.
};

}  // namespace stretto::bpe
