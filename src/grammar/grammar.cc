#include "grammar/grammar.h"

#include <grammar_functor.h>
#include <lark_converter.h>
#include <support/utils.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "grammar/converter.h"
#include "grammar/rules.h"
#include "text/reply_parser.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

// What cmake/xgrammar.cmake leaves to us.
// NOLINTBEGIN(readability-identifier-naming)
namespace xgrammar {

void LogFatalImpl(const std::string& /*file*/, int /*lineno*/, const std::string& message) {
  stretto::reject("the grammar cannot be compiled: {}", message.substr(0, std::min<size_t>(message.find('\n'), 200)));
}

// Its warnings are about schemas that never reach it, and about tokens that a matcher is expected to reject.
void LogMessageImpl(const std::string& /*file*/, int /*lineno*/, int /*level*/, const std::string& /*message*/) {}

Grammar LarkToGrammar(const std::string& /*lark_string*/, const std::optional<TokenizerInfo>& /*tokenizer_info*/,
                      const std::vector<NamedGrammar>& /*named_grammars*/) {
  stretto::fail("XGrammar was built without Lark");
}

Result<Grammar, StructuralTagError> StructuralTagToGrammar(const std::string& /*structural_tag_json*/,
                                                           const std::optional<TokenizerInfo>& /*tokenizer_info*/) {
  stretto::fail("XGrammar was built without structural tags");
}

}  // namespace xgrammar
// NOLINTEND(readability-identifier-naming)

namespace stretto {
namespace {

constexpr int64_t kCacheBytes = int64_t{256} << 20;
constexpr size_t kRulesCacheBytes = size_t{16} << 20;
constexpr unsigned kMaxCompileThreads = 8;
constexpr size_t kMaxForcedBytes = 4096;

// The model's tokens as a grammar sees them.
struct Vocabulary {
  Vocabulary(const Tokenizer& source, const ReplySyntax& syntax, std::string_view chat_template, int vocab_size)
      : tokenizer(source),
        size(vocab_size),
        thought_open(find(syntax.thought_open)),
        thought_close(find(syntax.thought_close)) {
    const auto spell = [this](const std::string& marker, grammar::MarkerByte byte) {
      const Token token = find(marker);
      if (token == kNoToken) return marker;
      markers.emplace_back(byte, token);
      return std::string(1, byte);
    };
    using enum grammar::CallForm;
    const bool uses_xml = chat_template.find("<function=") != std::string_view::npos;
    calls = {!syntax.string_quote.empty() ? kGemma
             : syntax.bare_json_calls     ? kLlama
             : uses_xml                   ? kXml
                                          : kHermes,
             spell(syntax.call_open, grammar::kCallOpen), spell(syntax.call_close, grammar::kCallClose),
             spell(syntax.string_quote, grammar::kStringQuote)};
  }

  Token find(const std::string& text) const {
    const Token token = text.empty() ? kNoToken : tokenizer.find(text).value_or(kNoToken);
    return token < size ? token : kNoToken;
  }

  // Empty for a token that no grammar allows.
  std::string bytes(Token token) const {
    for (const auto& [byte, marker] : markers) {
      if (token == marker) return {byte};
    }
    if (token >= tokenizer.size() || tokenizer.is_special(token) || token == thought_open || token == thought_close)
      return {};
    const std::string_view text = tokenizer.bytes(token);
    return std::ranges::any_of(text, grammar::is_marker_byte) ? std::string() : std::string(text);
  }

  // The tokens of as much of `text` as the tokenizer spells exactly.
  std::vector<Token> encode(std::string_view text) const {
    std::vector<Token> tokens;
    while (!text.empty()) {
      if (const auto marker = std::ranges::find(markers, text[0], &Marker::first); marker != markers.end()) {
        tokens.push_back(marker->second);
        text.remove_prefix(1);
        continue;
      }
      const auto* end = std::ranges::find_if(text, grammar::is_marker_byte);
      const size_t plain = valid_utf8_size(text.substr(0, end - text.begin()));
      if (plain == 0) break;
      const size_t before = text.size();
      for (const Token token : tokenizer.encode(MarkedText{std::string(text.substr(0, plain)), {{0, plain}}})) {
        const std::string spelled = token < size ? bytes(token) : "";
        if (spelled.empty() || !text.starts_with(spelled)) return tokens;
        tokens.push_back(token);
        text.remove_prefix(spelled.size());
      }
      if (text.size() == before) break;
    }
    return tokens;
  }

  using Marker = std::pair<char, Token>;

  const Tokenizer& tokenizer;
  int size;
  Token thought_open;
  Token thought_close;
  std::vector<Marker> markers;
  grammar::CallSyntax calls;
};

xgrammar::GrammarCompiler make_compiler(const Vocabulary& vocabulary) {
  std::vector<std::string> bytes(vocabulary.size);
  for (Token token = 0; token < vocabulary.size; ++token) bytes[token] = vocabulary.bytes(token);
  // With no stop tokens, since those are each request's own.
  const xgrammar::TokenizerInfo info(bytes, xgrammar::VocabType::RAW, vocabulary.size, std::vector<int32_t>());
  const unsigned threads = std::clamp(std::thread::hardware_concurrency() / 2, 1U, kMaxCompileThreads);
  return {info, static_cast<int>(threads), /*cache_enabled=*/true, kCacheBytes};
}

void set_bit(std::vector<uint32_t>& mask, Token token, bool value) {
  if (token < 0 || token / 32 >= std::ssize(mask)) return;
  const uint32_t bit = 1U << token % 32;
  mask[token / 32] = value ? mask[token / 32] | bit : mask[token / 32] & ~bit;
}

}  // namespace

std::string grammar::schema_to_ebnf(const std::string& schema) {
  return xgrammar::Grammar::FromJSONSchema(schema).ToString();
}

std::optional<std::string> grammar::find_regex_fault(const std::string& regex) {
  auto result = xgrammar::GrammarFSMBuilder::Regex(regex, /*json_string=*/true);
  if (result.IsErr()) return std::string(result.ErrRef().what()).substr(0, 200);
  const xgrammar::FSMWithStartEnd automaton = std::move(result).Unwrap();
  std::unordered_set<int> reachable;
  automaton.GetReachableStates(&reachable);
  if (std::ranges::any_of(reachable, [&](int state) { return automaton.IsEndState(state); })) return std::nullopt;
  return "it needs a quote, a backslash or a control character";
}

struct Grammar {
  std::shared_ptr<const Vocabulary> vocabulary;
  xgrammar::CompiledGrammar compiled;
  Thought thought;
};

struct GrammarCompiler::Parts {
  // XGrammar's cache goes by the rules, and this one saves writing them. It is emptied when it is full.
  std::string rules_for(const OutputConstraint& shape) {
    std::string key = grammar::shape_key(shape);
    std::unique_lock lock(mutex);
    if (const auto known = rules_by_shape.find(key); known != rules_by_shape.end()) return known->second;
    lock.unlock();
    std::string rules = grammar::write_reply_rules(shape, vocabulary->calls);
    lock.lock();
    rules_bytes += key.size() + rules.size();
    rules_by_shape.emplace(std::move(key), rules);
    if (rules_bytes > kRulesCacheBytes) {
      rules_by_shape.clear();
      rules_bytes = 0;
    }
    return rules;
  }

  std::mutex mutex;
  std::map<std::string, std::string> rules_by_shape;
  size_t rules_bytes = 0;

  std::shared_ptr<const Vocabulary> vocabulary;
  std::once_flag built;
  std::optional<xgrammar::GrammarCompiler> compiler;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, const ReplySyntax& syntax,
                                 std::string_view chat_template_source, int vocab_size)
    : parts_(std::make_unique<Parts>()) {
  parts_->vocabulary = std::make_shared<Vocabulary>(tokenizer, syntax, chat_template_source, vocab_size);
}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const OutputConstraint& shape, Thought thought) const {
  const Vocabulary& vocabulary = *parts_->vocabulary;
  if (vocabulary.thought_close == kNoToken) {
    if (thought == Thought::kOpen)
      reject("structured output needs thinking off: no token of this model ends a thought");
    thought = Thought::kNone;
  }
  const std::string rules = parts_->rules_for(shape);
  std::call_once(parts_->built, [&] { parts_->compiler = make_compiler(vocabulary); });
  return std::make_shared<Grammar>(Grammar{parts_->vocabulary, parts_->compiler->CompileGrammar(rules), thought});
}

struct Matcher::State {
  enum class Phase : uint8_t { kMayThink, kThinking, kShaping, kStopped };
  struct Step {
    Phase phase;   // After the token.
    bool matched;  // Whether it went to XGrammar.
  };

  bool is_stop(Token token) const { return std::ranges::count(stop_tokens, token) > 0; }
  Phase phase() const { return steps.back().phase; }

  std::optional<Step> step_for(Token token) {
    using enum Phase;
    const Vocabulary& vocabulary = *grammar->vocabulary;
    if (is_stop(token)) return may_stop() ? std::optional<Step>({kStopped, false}) : std::nullopt;
    if (phase() == kThinking) return Step{token == vocabulary.thought_close ? kShaping : kThinking, false};
    if (phase() == kMayThink && token == vocabulary.thought_open) return Step{kThinking, false};
    if (phase() != kStopped && matcher.AcceptToken(token)) return Step{kShaping, true};
    return std::nullopt;
  }

  bool may_stop() const { return phase() != Phase::kThinking && matcher.IsCompleted(); }

  bool allows(char byte) {
    const bool accepted = matcher.AcceptString({byte});
    if (accepted) matcher.Rollback(1);
    return accepted;
  }

  // The one byte that may come next apart from white space, if there is just one.
  std::optional<char> only_visible_byte() {
    std::optional<char> only;
    for (int value = 1; value < 256; ++value) {
      const auto byte = static_cast<char>(value);
      if (byte == ' ' || byte == '\t' || byte == '\n' || byte == '\r' || !allows(byte)) continue;
      if (only) return std::nullopt;
      only = byte;
    }
    return only;
  }

  // `last` is the byte before it.
  std::string forced_text(char last) {
    std::string text;
    int pieces = 0;
    for (; text.size() < kMaxForcedBytes && !matcher.IsCompleted(); ++pieces) {
      std::string piece = matcher.FindJumpForwardString();
      if (piece.empty() && allows('\n')) {
        if (const std::optional<char> byte = only_visible_byte()) {
          piece = last == ':' || last == ',' ? std::string{' ', *byte} : std::string{*byte};
        }
      }
      if (piece.empty() || !matcher.AcceptString(piece)) break;
      text += piece;
      last = text.back();
    }
    matcher.Rollback(pieces);
    return text;
  }

  std::shared_ptr<const Grammar> grammar;
  xgrammar::GrammarMatcher matcher;
  std::vector<Token> stop_tokens;
  std::vector<Step> steps;  // One for the start, and one for each token.
  std::vector<Token> tokens;
};

Matcher::Matcher(std::shared_ptr<const Grammar> grammar, std::span<const Token> stop_tokens) {
  using enum State::Phase;
  const Thought thought = grammar->thought;
  const xgrammar::GrammarMatcher matcher(grammar->compiled);
  const State::Step start{thought == Thought::kOpen      ? kThinking
                          : thought == Thought::kMayOpen ? kMayThink
                                                         : kShaping,
                          false};
  state_ =
      std::make_unique<State>(State{std::move(grammar), matcher, {stop_tokens.begin(), stop_tokens.end()}, {start}});
}

Matcher::~Matcher() = default;

bool Matcher::accept(Token token) {
  const std::optional<State::Step> step = state_->step_for(token);
  if (!step) return false;
  state_->steps.push_back(*step);
  state_->tokens.push_back(token);
  return true;
}

void Matcher::roll_back(size_t tokens) {
  int matched = 0;
  for (; tokens > 0; --tokens) {
    matched += state_->steps.back().matched;
    state_->steps.pop_back();
    state_->tokens.pop_back();
  }
  if (matched > 0) state_->matcher.Rollback(matched);
}

void Matcher::fill(std::vector<uint32_t>& mask) {
  using enum State::Phase;
  const Vocabulary& vocabulary = *state_->grammar->vocabulary;
  const State::Phase phase = state_->phase();
  int64_t words = xgrammar::GetBitmaskSize(vocabulary.size);
  mask.assign(words, phase == kThinking ? ~0U : 0U);
  if (phase == kMayThink || phase == kShaping) {
    DLTensor tensor{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
    state_->matcher.FillNextTokenBitmask(&tensor);
  }
  if (phase == kMayThink) set_bit(mask, vocabulary.thought_open, true);
  for (const Token token : state_->stop_tokens) set_bit(mask, token, state_->may_stop());
  for (Token token = vocabulary.size; token < words * 32; ++token) set_bit(mask, token, false);
}

std::vector<Token> Matcher::forced_tokens() {
  if (state_->phase() != State::Phase::kShaping) return {};
  const Vocabulary& vocabulary = *state_->grammar->vocabulary;
  const std::string before = state_->tokens.empty() ? "" : vocabulary.bytes(state_->tokens.back());
  const std::string text = state_->forced_text(before.empty() ? ' ' : before.back());
  std::vector<Token> tokens = vocabulary.encode(text);
  // Unless a value starts here, the model would often write the last bytes as part of a longer token.
  const bool clean_end =
      text.ends_with(':') || text.ends_with(" \"") || (!text.empty() && grammar::is_marker_byte(text.back()));
  if (!tokens.empty() && !clean_end) tokens.pop_back();
  return tokens;
}

}  // namespace stretto
