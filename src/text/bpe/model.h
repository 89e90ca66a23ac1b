#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/vocabulary.h"

namespace stretto::bpe {

// The merges in order of rank, as text.
struct MergeList {
  struct Sizes {
    uint32_t left;
    uint32_t right;
  };

  std::string text;  // Each merge's left then right token, back to back.
  std::vector<Sizes> sizes;
};

struct ModelOptions {
  std::string unk_token;  // If empty, a character that cannot be encoded is dropped.
  bool fuse_unk = false;
  bool byte_fallback = false;
  bool ignore_merges = false;  // A word that is a token is taken whole.
};

// Byte-pair encoding's tables.
class Model {
 public:
  Model(TokenStrings tokens, const MergeList& merges, ModelOptions options);

  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  friend class WordEncoder;

  struct Merge {
    Token left = kNoToken;
    Token right = kNoToken;
    uint32_t rank = 0;
    Token merged = kNoToken;
  };

  Token require(std::string_view text) const;
  size_t first_slot(Token left, Token right) const;
  size_t slot_of(Token left, Token right) const;

  Vocabulary vocabulary_;
  ModelOptions options_;
  Token unknown_ = kNoToken;
  std::array<Token, 256> byte_tokens_;  // <0x00> to <0xFF>, with byte fallback.
  std::vector<Merge> merges_;           // Open addressing; a power of two, at most two thirds full.
};

// Encodes words in O(n log n) time, reusing its memory. One per thread.
class WordEncoder {
 public:
  // No merge gives a token that is set in `forbidden`, which may be shorter than the vocabulary.
  WordEncoder(const Model& model, const std::vector<bool>& forbidden) : model_(model), forbidden_(forbidden) {}

  void append(std::string_view word, std::vector<Token>& tokens);

 private:
  // A node of a linked list. Merging keeps the left node, so an index also gives the order.
  struct Symbol {
    Token token;
    int32_t previous;
    int32_t next;
    const Model::Merge* merge;  // With the next symbol, or null.
  };

  bool allowed(Token token) const;
  void add_symbol(Token token);
  void add_characters(std::string_view word);
  void offer_merge(int32_t left);

  const Model& model_;
  const std::vector<bool>& forbidden_;
  std::vector<Symbol> symbols_;
  std::vector<uint64_t> queue_;  // A min-heap of (rank << 32 | left symbol). Entries may be out of date.
};

}  // namespace stretto::bpe
