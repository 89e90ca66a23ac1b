#include <algorithm>
#include <bit>
#include <optional>
#include <string>
#include <utility>

#include "base/ascii.h"
#include "grammar/compiled.h"
#include "grammar/grammar.h"

namespace stretto {
namespace {

using grammar::Chart;
using grammar::set_bit;

constexpr size_t kMaxForcedBytes = 4096;

}  // namespace

class Matcher::State {
 public:
  State(std::shared_ptr<const Grammar> grammar, std::span<const Token> stop_tokens)
      : grammar_(std::move(grammar)),
        vocabulary_(*grammar_->vocabulary),
        limits_(grammar_->limits),
        stop_tokens_(stop_tokens.begin(), stop_tokens.end()) {
    const Thought thought = limits_.thought;
    steps_.push_back({thought == Thought::kOpen      ? Phase::kThought
                      : thought == Thought::kMayOpen ? Phase::kBeforeThought
                                                     : Phase::kAnswer});
    if (!grammar_->rules) return;
    const Chart::Item root{grammar_->rules->graph.root};
    chart_.emplace(grammar_->rules->graph).add_column({&root, 1});
  }

  bool accept(Token token) {
    Step step = steps_.back();
    step.token = token;
    const bool allowed = take(step);
    if (allowed) steps_.push_back(step);
    if (!allowed) roll_back(0);
    return allowed;
  }

  void roll_back(size_t tokens) {
    steps_.resize(steps_.size() - tokens);
    if (chart_) chart_->drop_after(column());
  }

  int fill(std::vector<uint32_t>& mask) {
    const int size = vocabulary_.size();
    const bool all = phase() == Phase::kThought ? !budget_is_spent() : !chart_ && phase() != Phase::kStopped;
    mask.assign((size + 31) / 32, all ? ~0U : 0U);
    if (phase() == Phase::kThought) {
      set_bit(mask, vocabulary_.marker(grammar::kThoughtClose));
    } else if (chart_ && phase() != Phase::kStopped) {
      grammar_->rules->masks->add_allowed(*chart_, column(), grammar_->rules->node_numbers, mask);
    }
    if (const std::optional<bool> opens = may_open_thought())
      set_bit(mask, vocabulary_.marker(grammar::kThoughtOpen), *opens);
    for (const Token token : gaps()) set_bit(mask, token);
    for (const Token token : stop_tokens_) set_bit(mask, token, may_stop());
    for (Token token = size; token % 32 != 0; ++token) set_bit(mask, token, false);
    int allowed = 0;
    for (const uint32_t word : mask) allowed += std::popcount(word);
    return allowed;
  }

  std::vector<Token> forced_tokens() {
    if (phase() == Phase::kThought && budget_is_spent()) return {vocabulary_.marker(grammar::kThoughtClose)};
    if (!chart_ || (phase() != Phase::kAnswer && phase() != Phase::kAfterThought)) return {};
    const std::string text = forced_text(steps_.size() > 1 ? vocabulary_.bytes(steps_.back().token).back() : ' ');
    std::vector<Token> tokens = vocabulary_.encode(text);
    // Unless a value starts here, the model would often write the last bytes as part of a longer token.
    const bool clean_end =
        text.ends_with(':') || text.ends_with(" \"") || (!text.empty() && grammar::is_marker_byte(text.back()));
    if (!tokens.empty() && !clean_end) tokens.pop_back();
    return tokens;
  }

  int vocab_size() const { return vocabulary_.size(); }

 private:
  // Free text stays before or after its thought for as long as it is blank, as ReplyParser has it.
  enum class Phase : uint8_t { kBeforeThought, kThought, kAfterThought, kAnswer, kStopped };

  // The state after a token.
  struct Step {
    Phase phase = Phase::kAnswer;
    Token token = kNoToken;
    int column = 0;
    int thought_tokens = 0;
  };

  Phase phase() const { return steps_.back().phase; }
  int column() const { return steps_.back().column; }
  bool budget_is_spent() const {
    return steps_.back().thought_tokens >= limits_.thinking_budget.value_or(grammar::kUnbounded);
  }

  // Nothing where the marker would open no thought, and is a token like any other.
  std::optional<bool> may_open_thought() const {
    if (phase() == Phase::kBeforeThought) return true;
    return phase() == Phase::kAfterThought ? std::optional(grammar_->is_free && !budget_is_spent()) : std::nullopt;
  }

  // The line breaks that set a thought off from a verbatim answer, and are no part of that.
  std::vector<Token> gaps() const {
    std::vector<Token> tokens;
    if (phase() != Phase::kAfterThought || !grammar_->is_verbatim) return tokens;
    for (const char* gap : {"\n", "\n\n"}) {
      if (const std::vector<Token> spelled = vocabulary_.encode(gap); spelled.size() == 1) tokens.push_back(spelled[0]);
    }
    return tokens;
  }

  bool may_stop() const {
    if (phase() == Phase::kStopped) return true;
    const bool is_long_enough = std::ssize(steps_) > limits_.min_tokens;
    if (!chart_) return is_long_enough;
    return phase() != Phase::kThought && chart_->is_complete(column()) &&
           (is_long_enough || chart_->items(column()).empty());
  }

  // Turns the last step into the one after its token.
  bool take(Step& step) {
    if (std::ranges::count(stop_tokens_, step.token) > 0) {
      if (!grammar_->is_free) step.phase = Phase::kStopped;
      return may_stop();
    }
    if (phase() == Phase::kStopped) return false;
    if (phase() == Phase::kThought) {
      const bool closes = step.token == vocabulary_.marker(grammar::kThoughtClose);
      step.thought_tokens += closes ? 0 : 1;
      if (closes) step.phase = Phase::kAfterThought;
      return closes || !budget_is_spent();
    }
    if (const auto opens = may_open_thought(); opens && step.token == vocabulary_.marker(grammar::kThoughtOpen)) {
      step.phase = Phase::kThought;
      return *opens;
    }
    const std::string bytes = vocabulary_.bytes(step.token);
    if (!grammar_->is_free || !trim(bytes).empty()) step.phase = Phase::kAnswer;
    if (!chart_ || std::ranges::count(gaps(), step.token) > 0) return true;
    return std::ranges::all_of(
        bytes, [&](char byte) { return (step.column = chart_->advance(step.column, byte)) != Chart::kRejected; });
  }

  // The bytes that may follow, with blanks and others apart. It gives up at the second that is not blank.
  std::pair<std::string, std::string> next_bytes(int at) {
    std::string blanks, visible;
    for (int value = 1; value < 256 && visible.size() < 2; ++value) {
      const auto byte = static_cast<char>(value);
      if (!chart_->scan(at, value).empty()) (kBlanks.find(byte) != std::string::npos ? blanks : visible) += byte;
    }
    return {blanks, visible};
  }

  // `last` is the byte before it.
  std::string forced_text(char last) {
    std::string text;
    for (int at = column(); text.size() < kMaxForcedBytes && !chart_->is_complete(at);) {
      const auto [blanks, visible] = next_bytes(at);
      const bool is_layout = !grammar_->is_verbatim && visible.size() == 1 && blanks.find('\n') != std::string::npos;
      if (!is_layout && blanks.size() + visible.size() != 1) break;
      const bool wants_space = is_layout && (last == ':' || last == ',') && blanks.find(' ') != std::string::npos;
      last = wants_space ? ' ' : (visible + blanks)[0];
      text += last;
      at = chart_->advance(at, last);
    }
    roll_back(0);
    return text;
  }

  std::shared_ptr<const Grammar> grammar_;
  const grammar::Vocabulary& vocabulary_;
  const ReplyLimits& limits_;
  std::vector<Token> stop_tokens_;
  std::optional<Chart> chart_;  // Empty if there are no rules.
  std::vector<Step> steps_;     // One for the start, and one for each token.
};

Matcher::Matcher(std::shared_ptr<const Grammar> grammar, std::span<const Token> stop_tokens)
    : state_(std::make_unique<State>(std::move(grammar), stop_tokens)) {}

Matcher::~Matcher() = default;

bool Matcher::accept(Token token) { return state_->accept(token); }
void Matcher::roll_back(size_t tokens) { state_->roll_back(tokens); }
int Matcher::fill(std::vector<uint32_t>& mask) { return state_->fill(mask); }
int Matcher::vocab_size() const { return state_->vocab_size(); }
std::vector<Token> Matcher::forced_tokens() { return state_->forced_tokens(); }

}  // namespace stretto
