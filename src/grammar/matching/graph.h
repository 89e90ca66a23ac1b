// A context-free grammar in the form in which it is matched: each rule is an automaton over bytes, whose states may
// also call rules and terminals.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "grammar/matching/terminal.h"

namespace stretto::grammar {

struct Graph {
  struct Edge {
    uint8_t first;
    uint8_t last;
    int target;
  };

  struct Call {
    int callee;  // A rule's first state, or a terminal's number after all the states.
    int target;  // The state after it.
    int least = 1;
    int most = 1;
  };

  struct State {
    std::vector<Edge> edges;
    std::vector<Call> calls;
    std::vector<int> jumps;  // The states that it reaches without a byte.
    bool ends_rule = false;
  };

  int nodes() const { return static_cast<int>(states.size() + terminals.size()); }

  // Null if `node` is a state.
  const Terminal* terminal(int node) const {
    return node < std::ssize(states) ? nullptr : &terminals[node - states.size()];
  }

  std::vector<State> states;
  std::vector<Terminal> terminals;
  int root = 0;
};

// From EBNF that Rules wrote, in which Token(n) stands for terminal n.
Graph build_graph(const std::string& ebnf, std::vector<Terminal> terminals);

// From a user's grammar in GBNF, which then matches no marker. A refusal says where its syntax is wrong.
Graph read_gbnf(const std::string& gbnf);

}  // namespace stretto::grammar
