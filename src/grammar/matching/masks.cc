#include "grammar/matching/masks.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <unordered_map>

namespace stretto::grammar {
namespace {

constexpr size_t kMaxHeldBytes = size_t{128} << 20;  // Beyond this the cache is emptied.
constexpr size_t kEntryBytes = 200;
constexpr size_t kMaxListedTokens = 512;
constexpr int kLongestMarker = 32;

// Advances a chart for a walk over the trie. Columns that grow from equal items are made once, so a loop such as [^\n]*
// costs one lookup for each trie node.
class ColumnMemo {
 public:
  explicit ColumnMemo(Chart& chart) : chart_(chart) {}

  bool step(int& column, uint8_t byte) {
    const auto [transition, is_new] =
        transitions_.try_emplace(static_cast<uint64_t>(column) << 8 | byte, Chart::kRejected);
    if (is_new) {
      if (const std::span<const Chart::Item> moved = chart_.scan(column, byte); !moved.empty()) {
        const auto [known, is_new_column] = columns_.try_emplace({moved.begin(), moved.end()});
        if (is_new_column) known->second = chart_.add_column(moved);
        transition->second = known->second;
      }
    }
    column = transition->second;
    return column != Chart::kRejected;
  }

 private:
  Chart& chart_;
  std::unordered_map<uint64_t, int> transitions_;
  std::map<std::vector<Chart::Item>, int> columns_;
};

}  // namespace

MaskCache::MaskCache(const std::vector<std::string>& token_bytes)
    : trie_(1), next_twin_(token_bytes.size(), kNoToken), longest_token_(kLongestMarker) {
  std::vector<Token> tokens(token_bytes.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::sort(tokens, [&](Token a, Token b) { return token_bytes[a] < token_bytes[b]; });
  std::vector<int> path = {0};
  std::string_view previous;
  for (const Token token : tokens) {
    const std::string_view bytes = token_bytes[token];
    path.resize(std::ranges::mismatch(bytes, previous).in1 - bytes.begin() + 1);
    while (path.size() <= bytes.size()) {
      trie_.push_back({.parent = path.back(),
                       .depth = static_cast<uint16_t>(path.size()),
                       .byte = static_cast<uint8_t>(bytes[path.size() - 1])});
      path.push_back(static_cast<int>(trie_.size()) - 1);
    }
    for (const int node : path) trie_[node].end = static_cast<int>(trie_.size());
    next_twin_[token] = std::exchange(trie_[path.back()].token, token);
    longest_token_ = std::max(longest_token_, static_cast<int>(bytes.size()));
    previous = bytes;
  }
}

std::vector<uint64_t> MaskCache::number_nodes(const Graph& graph) {
  const std::lock_guard lock(mutex_);
  std::vector<uint64_t> numbers(graph.states.size());
  for (uint64_t& number : numbers) number = next_number_++;
  for (const Terminal& terminal : graph.terminals) {
    const auto [entry, is_new] = terminal_numbers_.try_emplace(terminal.key(), next_number_++);
    if (is_new) held_bytes_ += terminal.key().size() + kEntryBytes;
    numbers.push_back(entry->second);
  }
  return numbers;
}

// `step` moves a state past a byte if it can, and `ends` tells whether the rule may end in a state. An end before the
// first byte does not count, since the column has further items for what follows it.
template <class State, class Step, class Ends>
MaskCache::Verdicts MaskCache::judge_tokens(State start, Step step, Ends ends) const {
  Verdicts verdicts;
  std::vector<std::pair<State, bool>> path(longest_token_ + 1, {start, false});  // The flag: it may have ended.
  for (int at = 1; at < std::ssize(trie_);) {
    const Node& node = trie_[at];
    auto& [state, may_have_ended] = path[node.depth] = path[node.depth - 1];
    if (!step(state, node.byte)) {
      if (may_have_ended) verdicts.open_subtrees.push_back(at);
      at = node.end;
      continue;
    }
    may_have_ended = may_have_ended || ends(state);
    for (Token token = node.token; token != kNoToken; token = next_twin_[token]) verdicts.tokens.push_back(token);
    ++at;
  }
  if (verdicts.tokens.size() > kMaxListedTokens) {
    verdicts.mask.resize((next_twin_.size() + 31) / 32);
    for (const Token token : std::exchange(verdicts.tokens, {})) set_bit(verdicts.mask, token);
  }
  return verdicts;
}

MaskCache::Verdicts MaskCache::judge_from_state(Chart& chart, int state) const {
  ColumnMemo memo(chart);
  const auto step = [&](int& column, uint8_t byte) { return memo.step(column, byte); };
  const Chart::Item alone{state};
  const int start = chart.add_column({&alone, 1});
  Verdicts verdicts = judge_tokens(start, step, [&](int column) { return chart.is_complete(column); });
  chart.drop_after(start - 1);
  return verdicts;
}

std::shared_ptr<const MaskCache::Verdicts> MaskCache::verdicts_of(Chart& chart, const Chart::Item& item,
                                                                  uint64_t number) {
  const Terminal* terminal = chart.graph().terminal(item.node);
  const Cursor cursor = terminal != nullptr ? terminal->without_far_limit(item.cursor, longest_token_) : Cursor{};
  std::unique_lock lock(mutex_);
  if (const auto known = verdicts_.find({number, cursor}); known != verdicts_.end()) return known->second;
  lock.unlock();

  const auto step = [terminal](Cursor& at, uint8_t byte) { return terminal->step(at, byte); };
  const auto ends = [terminal](const Cursor& at) { return terminal->is_complete(at); };
  const auto verdicts = std::make_shared<Verdicts>(terminal != nullptr ? judge_tokens(cursor, step, ends)
                                                                       : judge_from_state(chart, item.node));
  lock.lock();
  held_bytes_ += kEntryBytes + 4 * (verdicts->mask.size() + verdicts->tokens.size() + verdicts->open_subtrees.size());
  if (held_bytes_ > kMaxHeldBytes) {
    verdicts_.clear();
    terminal_numbers_.clear();
    held_bytes_ = 0;
  }
  return verdicts_[{number, cursor}] = verdicts;
}

void MaskCache::try_subtrees(Chart& chart, int column, std::span<const int> subtrees, std::span<uint32_t> mask) const {
  ColumnMemo memo(chart);
  std::vector<int> path = {0};                           // By depth, the trie nodes that lead to the present one,
  std::vector<int> columns(longest_token_ + 1, column);  // and the column after each.
  const auto enter = [&](int at) {
    const Node& node = trie_[at];
    path.resize(node.depth);
    if (!memo.step(columns[node.depth] = columns[node.depth - 1], node.byte)) return false;
    path.push_back(at);
    return true;
  };
  std::vector<int> ancestors;
  int done = 0;
  for (const int root : subtrees) {
    if (root < done) continue;
    done = trie_[root].end;
    ancestors.clear();
    for (int at = trie_[root].parent; trie_[at].depth >= path.size() || path[trie_[at].depth] != at;
         at = trie_[at].parent) {
      ancestors.push_back(at);
    }
    std::for_each(ancestors.rbegin(), ancestors.rend(), enter);  // Some item has taken these bytes already.
    for (int at = root; at < done;) {
      if (!enter(at)) {
        at = trie_[at].end;
        continue;
      }
      for (Token token = trie_[at++].token; token != kNoToken; token = next_twin_[token]) set_bit(mask, token);
    }
  }
  chart.drop_after(column);
}

void MaskCache::add_allowed(Chart& chart, int column, std::span<const uint64_t> node_numbers,
                            std::span<uint32_t> mask) {
  std::vector<int> open_subtrees;
  for (size_t i = 0; i < chart.items(column).size(); ++i) {
    const Chart::Item item = chart.items(column)[i];  // A copy, since judging adds to the chart.
    const std::shared_ptr<const Verdicts> verdicts = verdicts_of(chart, item, node_numbers[item.node]);
    for (size_t word = 0; word < verdicts->mask.size(); ++word) mask[word] |= verdicts->mask[word];
    for (const Token token : verdicts->tokens) set_bit(mask, token);
    const auto added =
        open_subtrees.insert(open_subtrees.end(), verdicts->open_subtrees.begin(), verdicts->open_subtrees.end());
    std::inplace_merge(open_subtrees.begin(), added, open_subtrees.end());
    open_subtrees.erase(std::unique(open_subtrees.begin(), open_subtrees.end()), open_subtrees.end());
  }
  try_subtrees(chart, column, open_subtrees, mask);
}

}  // namespace stretto::grammar
