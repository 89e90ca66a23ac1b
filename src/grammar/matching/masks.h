// Which tokens a chart's column can take.
//
// Most tokens are judged by one item alone: they fit within its rule, or fail before that can end. Those verdicts are
// worked out when a reply first reaches the item, and kept for all requests. Only the tokens that run past the end of
// the rule are tried on the chart itself. So compiling a grammar does not depend on the size of the vocabulary.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/token.h"
#include "grammar/matching/chart.h"

namespace stretto::grammar {

// Safe to share between threads.
class MaskCache {
 public:
  // By token, its bytes in the grammar's alphabet.
  explicit MaskCache(const std::vector<std::string>& token_bytes);

  // For each node of the graph, the number under which its verdicts are kept. Equal terminals share one.
  std::vector<uint64_t> number_nodes(const Graph& graph);

  // Sets the bits of the tokens that may follow `column`, which must be the chart's last.
  void add_allowed(Chart& chart, int column, std::span<const uint64_t> node_numbers, std::span<uint32_t> mask);

 private:
  // The trie of all tokens, in preorder.
  struct Node {
    int end = 0;  // Of its subtree.
    int parent = 0;
    Token token = kNoToken;
    uint16_t depth = 0;
    uint8_t byte = 0;
  };

  struct Verdicts {
    std::vector<uint32_t> mask;  // Of the tokens that fit; if they are few it is empty, and they are listed.
    std::vector<Token> tokens;
    std::vector<int> open_subtrees;  // Those that go on past the end of the rule.
  };

  template <class State, class Step, class Ends>
  Verdicts judge_tokens(State start, Step step, Ends ends) const;
  Verdicts judge_from_state(Chart& chart, int state) const;
  std::shared_ptr<const Verdicts> verdicts_of(Chart& chart, const Chart::Item& item, uint64_t number);
  void try_subtrees(Chart& chart, int column, std::span<const int> subtrees, std::span<uint32_t> mask) const;

  std::vector<Node> trie_;
  std::vector<Token> next_twin_;  // By token, another that has the same bytes.
  int longest_token_ = 0;         // In bytes, and at least as long as any marker's text.

  std::mutex mutex_;
  std::map<std::pair<uint64_t, Cursor>, std::shared_ptr<const Verdicts>> verdicts_;
  std::map<std::string, uint64_t> terminal_numbers_;
  uint64_t next_number_ = 0;
  size_t held_bytes_ = 0;
};

inline void set_bit(std::span<uint32_t> mask, Token token, bool value = true) {
  if (token < 0 || token / 32 >= std::ssize(mask)) return;
  const uint32_t bit = 1U << token % 32;
  mask[token / 32] = value ? mask[token / 32] | bit : mask[token / 32] & ~bit;
}

}  // namespace stretto::grammar
