#include "text/jinja/analysis.h"

#include <algorithm>
#include <vector>

namespace stretto::jinja {
namespace {

// What is left of an expression without its filters and slices.
const Node& source_of(const Node& node) {
  return node.kind == NodeKind::kFilter || node.kind == NodeKind::kSlice ? source_of(node[0]) : node;
}

bool is_among(const Node& node, const std::vector<bool>& symbols) {
  return node.kind == NodeKind::kVariable && symbols[node.symbol];
}

// By symbol: `messages`, and the variables that are assigned from it directly or through others.
std::vector<bool> find_message_lists(const Program& program) {
  std::vector<std::vector<int>> assigned_from(program.symbols.size());
  std::vector<int> unvisited;
  for (const Node& node : program.nodes) {
    if (node.kind == NodeKind::kVariable && node.name == "messages") unvisited.push_back(node.symbol);
    if (node.kind != NodeKind::kSet || node[0].kind != NodeKind::kVariable) continue;
    const Node& source = source_of(node[1]);
    if (source.kind == NodeKind::kVariable) assigned_from[source.symbol].push_back(node[0].symbol);
  }
  std::vector<bool> found(program.symbols.size());
  while (!unvisited.empty()) {
    const int symbol = unvisited.back();
    unvisited.pop_back();
    if (!found[symbol]) unvisited.insert(unvisited.end(), assigned_from[symbol].begin(), assigned_from[symbol].end());
    found[symbol] = true;
  }
  return found;
}

bool is_content(const Node& node, const std::vector<bool>& messages) {
  switch (node.kind) {
    case NodeKind::kVariable: return node.name == "content";
    case NodeKind::kAttribute: return node.name == "content" && is_among(node[0], messages);
    case NodeKind::kItem:
      return node[1].kind == NodeKind::kConstant && node[1].name == "content" && is_among(node[0], messages);
    default: return false;
  }
}

}  // namespace

bool iterates_content(const Program& program) {
  const std::vector<bool> lists = find_message_lists(program);
  std::vector<bool> messages(program.symbols.size());
  for (const Node& node : program.nodes) {
    if (node.kind == NodeKind::kFor && node[0].kind == NodeKind::kVariable && is_among(source_of(node[1]), lists)) {
      messages[node[0].symbol] = true;
    }
  }
  return std::ranges::any_of(program.nodes, [&](const Node& node) {
    return node.kind == NodeKind::kFor && is_content(source_of(node[1]), messages);
  });
}

}  // namespace stretto::jinja
