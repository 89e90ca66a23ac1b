#include "decode/speculative/draft_tree.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>
#include <utility>

#include "decode/settings.h"

namespace stretto {

void DraftTree::make_chain(Token bonus, std::span<const Token> drafts) {
  tokens_.assign(1, bonus);
  parents_.assign(1, -1);
  for (const Token draft : drafts) add_leaf(this->drafts(), draft);
}

// No node is likelier than its parent or its better-ranked sibling, so the frontier needs only the best child and the
// next sibling of each node that was taken.
double DraftTree::grow_best_first(Token bonus, std::span<const Score> slots, int nodes) {
  const auto offer = [&](double parent_logprob, int parent, int depth, int rank) {
    if (depth == std::ssize(slots) || rank == kMaxAlternatives) return;
    const Alternative& alternative = slots[depth].alternatives[rank];
    if (alternative.token == kNoToken) return;
    frontier_.push_back({parent_logprob + alternative.logprob, parent, depth, rank});
    std::ranges::push_heap(frontier_, {}, &Candidate::logprob);
  };
  make_chain(bonus, {});
  frontier_.clear();
  offer(0, 0, 0, 0);
  double expected = 0;
  while (drafts() < nodes && !frontier_.empty()) {
    std::ranges::pop_heap(frontier_, {}, &Candidate::logprob);
    const Candidate best = frontier_.back();
    frontier_.pop_back();
    const Alternative& chosen = slots[best.depth].alternatives[best.rank];
    add_leaf(best.parent, chosen.token);
    expected += std::exp(best.logprob);
    offer(best.logprob - chosen.logprob, best.parent, best.depth, best.rank + 1);
    offer(best.logprob, drafts(), best.depth + 1, 0);
  }
  order_depth_first();
  return expected;
}

// In depth-first order the likeliest path lies in consecutive KV slots, so accepting it moves nothing.
void DraftTree::order_depth_first() {
  const int size = drafts() + 1;
  std::array<int, kMaxTreeNodes + 1> subtree;
  subtree.fill(1);
  for (int node = size - 1; node > 0; --node) subtree[parents_[node]] += subtree[node];

  std::array<int, kMaxTreeNodes + 1> place{};
  std::array<int, kMaxTreeNodes + 1> next_child{1};
  std::array<std::pair<Token, int>, kMaxTreeNodes + 1> ordered;
  for (int node = 1; node < size; ++node) {
    const int parent = parents_[node];
    place[node] = std::exchange(next_child[parent], next_child[parent] + subtree[node]);
    next_child[node] = place[node] + 1;
    ordered[place[node]] = {tokens_[node], place[parent]};
  }
  for (int node = 1; node < size; ++node) std::tie(tokens_[node], parents_[node]) = ordered[node];
}

void DraftTree::drafts_up_to(int node, std::vector<Token>& drafts) const {
  drafts.clear();
  for (; node > 0; node = parents_[node]) drafts.push_back(tokens_[node]);
  std::reverse(drafts.begin(), drafts.end());
}

void DraftTree::walk(std::span<const Score> picks, std::vector<int>& path) const {
  path.assign(1, 0);
  for (int node = 1; node <= drafts(); ++node) {
    if (parents_[node] == path.back() && tokens_[node] == picks[path.back()].token) path.push_back(node);
  }
}

double expected_chain_length(std::span<const Score> slots) {
  double expected = 0;
  double logprob = 0;
  for (const Score& slot : slots) {
    logprob += slot.best_logprob;
    expected += std::exp(logprob);
  }
  return expected;
}

}  // namespace stretto
