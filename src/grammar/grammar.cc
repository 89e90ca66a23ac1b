#include "grammar/grammar.h"

#include <map>
#include <mutex>
#include <string>

#include "base/error.h"
#include "grammar/compiled.h"
#include "grammar/reply_rules.h"

namespace stretto {
namespace {

constexpr size_t kMaxCachedBytes = size_t{128} << 20;  // Beyond this the cache is emptied.
constexpr size_t kBytesPerState = 160;

size_t estimate_bytes(const grammar::Graph& graph) {
  size_t bytes = graph.nodes() * kBytesPerState;
  for (const grammar::Terminal& terminal : graph.terminals) bytes += terminal.table_size() * sizeof(int) + 1024;
  return bytes;
}

}  // namespace

struct GrammarCompiler::Parts {
  std::shared_ptr<const CompiledRules> rules_for(const OutputConstraint& constraint) {
    std::string key = grammar::constraint_key(constraint);
    std::unique_lock lock(mutex);
    if (const auto known = cache.find(key); known != cache.end()) return known->second;
    lock.unlock();

    grammar::Graph graph = grammar::write_reply_rules(constraint, vocabulary->syntax(), vocabulary->marker_texts());
    std::call_once(masks_built, [this] {
      std::vector<std::string> bytes(vocabulary->size());
      for (Token token = 0; token < vocabulary->size(); ++token) bytes[token] = vocabulary->bytes(token);
      masks = std::make_shared<grammar::MaskCache>(bytes);
    });
    std::vector<uint64_t> numbers = masks->number_nodes(graph);
    auto rules = std::make_shared<CompiledRules>(CompiledRules{std::move(graph), masks, std::move(numbers)});

    lock.lock();
    cached_bytes += key.size() + estimate_bytes(rules->graph);
    cache.emplace(std::move(key), rules);
    if (cached_bytes > kMaxCachedBytes) {
      cache.clear();
      cached_bytes = 0;
    }
    return rules;
  }

  std::shared_ptr<const grammar::Vocabulary> vocabulary;
  std::once_flag masks_built;
  std::shared_ptr<grammar::MaskCache> masks;

  std::mutex mutex;
  std::map<std::string, std::shared_ptr<const CompiledRules>> cache;
  size_t cached_bytes = 0;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, const ReplySyntax& syntax, int vocab_size)
    : parts_(std::make_unique<Parts>()) {
  parts_->vocabulary = std::make_shared<grammar::Vocabulary>(tokenizer, syntax, vocab_size);
}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const OutputConstraint& constraint, ReplyLimits limits) const {
  if (parts_->vocabulary->marker(grammar::kThoughtClose) == kNoToken && limits.thought != Thought::kNone) {
    if (limits.thinking_budget) {
      reject_field("thinking_budget", "thinking_budget cannot be enforced: no token of this model ends a thought");
    }
    if (limits.thought == Thought::kOpen && !constraint.is_free()) {
      reject("structured output needs thinking off: no token of this model ends a thought");
    }
    limits.thought = Thought::kNone;
  }
  const bool has_rules = constraint.answer != OutputConstraint::Answer::kAnything;
  return std::make_shared<Grammar>(Grammar{parts_->vocabulary, has_rules ? parts_->rules_for(constraint) : nullptr,
                                           limits, constraint.is_free(), constraint.is_verbatim()});
}

}  // namespace stretto
