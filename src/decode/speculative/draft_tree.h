// The rows of one verify pass. Node 0 is the bonus token, and every other node is a draft that follows an earlier one.
#pragma once

#include <span>
#include <vector>

#include "backend/scoring.h"

namespace stretto {

class DraftTree {
 public:
  void make_chain(Token bonus, std::span<const Token> drafts);

  // Adds a node that follows node `parent`. In a chain, node d is the one after d drafts.
  void add_leaf(int parent, Token token) {
    parents_.push_back(parent);
    tokens_.push_back(token);
  }

  // The `nodes` likeliest continuations, taking the alternatives of slots[d] as the distribution at depth d + 1
  // whatever came before (DDTree, arXiv 2604.12989). Returns how many drafts that expects to be kept.
  double grow_best_first(Token bonus, std::span<const Score> slots, int nodes);

  int drafts() const { return static_cast<int>(tokens_.size()) - 1; }
  std::span<const Token> tokens() const { return tokens_; }
  std::span<const int> parents() const { return parents_; }

  // The drafts on the way from the root to `node`, its own included.
  void drafts_up_to(int node, std::vector<Token>& drafts) const;

  // The nodes from the root on, for as long as the target's pick at one is a child of it.
  void walk(std::span<const Score> picks, std::vector<int>& path) const;

 private:
  struct Candidate {
    double logprob = 0;  // Of the whole path.
    int parent = 0;
    int depth = 0;  // Its slot.
    int rank = 0;   // Among the slot's alternatives.
  };

  void order_depth_first();

  std::vector<Token> tokens_;
  std::vector<int> parents_;
  std::vector<Candidate> frontier_;
};

// How many drafts of the chain of best tokens the same distributions expect to be kept.
double expected_chain_length(std::span<const Score> slots);

}  // namespace stretto
