// XGrammar parses EBNF and turns each rule into an automaton. This is the one file that includes its headers.

#include "grammar/matching/graph.h"

#include <grammar_functor.h>
#include <grammar_parser.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "base/error.h"

// What cmake/xgrammar.cmake leaves to us.
// NOLINTBEGIN(readability-identifier-naming)
namespace xgrammar {

// Only a syntax error's message is written for users. The others speak of the library's insides.
void LogFatalImpl(const std::string& /*file*/, int /*lineno*/, const std::string& message) {
  const size_t place = message.starts_with("EBNF ") ? message.find("at line ") : std::string::npos;
  if (place == std::string::npos) stretto::reject("it uses a construct that cannot be enforced");
  stretto::reject("it is not valid GBNF {}", message.substr(place, 200));
}

void LogMessageImpl(const std::string& /*file*/, int /*lineno*/, int /*level*/, const std::string& /*message*/) {}

}  // namespace xgrammar
// NOLINTEND(readability-identifier-naming)

namespace stretto::grammar {
namespace {

constexpr size_t kMaxGbnfBytes = size_t{128} << 10;

// Until the states have been counted, a callee is a rule's number, or -1 less a terminal's.
void add_edge(const xgrammar::CompactFSM& automaton, const xgrammar::FSMEdge& edge, int target, size_t terminals,
              Graph::State& state) {
  if (edge.IsCharRange()) {
    state.edges.push_back({static_cast<uint8_t>(edge.min), static_cast<uint8_t>(edge.max), target});
  } else if (edge.IsEpsilon()) {
    state.jumps.push_back(target);
  } else if (edge.IsRuleRef()) {
    state.calls.push_back({edge.GetRefRuleId(), target});
  } else if (edge.IsRepeatRef()) {
    const auto repeat = automaton.GetRepeatEdgeInfo(edge.GetAuxIndex());
    state.calls.push_back({repeat.RuleId(), target, repeat.Lower(), repeat.Upper() < 0 ? kUnbounded : repeat.Upper()});
  } else if (edge.IsToken() && terminals > 0) {
    state.calls.push_back({-1 - automaton.GetTokenEdgeInfo(edge.GetAuxIndex()).TokenIds()[0], target});
  } else {
    reject("it names tokens, which cannot be enforced");
  }
}

// The chart returns to a state after each of its repeats, so that state must offer nothing else.
void isolate_repeats(std::vector<Graph::State>& states) {
  std::vector<Graph::State> added;
  for (Graph::State& state : states) {
    const auto is_repeat = [](const Graph::Call& call) { return call.least != 1 || call.most != 1; };
    for (const Graph::Call& call : state.calls) {
      if (!is_repeat(call)) continue;
      state.jumps.push_back(static_cast<int>(states.size() + added.size()));
      added.push_back({.calls = {call}});
    }
    std::erase_if(state.calls, is_repeat);
  }
  states.insert(states.end(), added.begin(), added.end());
}

// XGrammar's optimizer, less the passes that serve only its own matcher. One of them writes counted repeats out, in a
// form that is ambiguous above 128; the chart counts repeats itself.
xgrammar::Grammar parse_to_automata(const std::string& ebnf) {
  xgrammar::Grammar parsed = xgrammar::GrammarNormalizer::Apply(xgrammar::ParseEBNF(ebnf));
  for (int rule = 0; rule < parsed->NumRules(); ++rule) {
    const auto& attributes = parsed->GetRule(rule);
    if (attributes.max_tokens >= 0 || attributes.max_chars >= 0 || attributes.is_lazy || attributes.temperature) {
      reject("it gives a rule an attribute, which cannot be enforced");
    }
  }
  xgrammar::ByteStringFuser::Apply(&parsed);
  xgrammar::RuleInliner::Apply(&parsed);
  parsed = xgrammar::DeadCodeEliminator::Apply(parsed);
  parsed->allow_empty_rule_ids = xgrammar::AllowEmptyRuleAnalyzer::Apply(parsed);
  xgrammar::RepetitionNormalizer::Apply(&parsed);
  xgrammar::GrammarFSMBuilder::Apply(&parsed);
  return parsed;
}

}  // namespace

Graph build_graph(const std::string& ebnf, std::vector<Terminal> terminals) {
  const xgrammar::Grammar parsed = parse_to_automata(ebnf);
  Graph graph{.terminals = std::move(terminals)};
  std::vector<int> starts;
  for (int rule = 0; rule < parsed->NumRules(); ++rule) {
    const auto& automaton = parsed->per_rule_fsms[rule]->GetFsm();
    const int start = starts.emplace_back(static_cast<int>(graph.states.size()));
    std::vector<int> reached = {automaton.GetStart()};
    std::unordered_map<int, int> numbers = {{automaton.GetStart(), start}};
    for (size_t i = 0; i < reached.size(); ++i) {
      Graph::State& state = graph.states.emplace_back();
      state.ends_rule = automaton.IsEndState(reached[i]);
      for (const xgrammar::FSMEdge& edge : automaton.GetFsm().GetEdges(reached[i])) {
        const auto [entry, is_new] = numbers.try_emplace(edge.target, start + static_cast<int>(reached.size()));
        if (is_new) reached.push_back(edge.target);
        add_edge(parsed->complete_fsm, edge, entry->second, graph.terminals.size(), state);
      }
    }
  }
  isolate_repeats(graph.states);
  const int states = static_cast<int>(graph.states.size());
  for (Graph::State& state : graph.states) {
    for (Graph::Call& call : state.calls)
      call.callee = call.callee < 0 ? states - 1 - call.callee : starts[call.callee];
  }
  graph.root = starts[parsed->GetRootRuleId()];
  return graph;
}

Graph read_gbnf(const std::string& gbnf) {
  if (gbnf.size() > kMaxGbnfBytes) reject("it is larger than {}", format_bytes(kMaxGbnfBytes));
  if (gbnf.find('\0') != std::string::npos) reject("it holds a NUL character");
  if (gbnf.find("::=") == std::string::npos) reject(R"(it is not GBNF, whose rules read: root ::= "yes" | "no")");
  Graph graph = build_graph(gbnf, {});
  for (Graph::State& state : graph.states) {
    for (Graph::Edge& edge : state.edges) edge.first = std::max<uint8_t>(edge.first, kOpaque + 1);
  }
  return graph;
}

}  // namespace stretto::grammar
