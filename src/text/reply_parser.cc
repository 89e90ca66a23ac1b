#include "text/reply_parser.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/ascii.h"
#include "text/reply/call_reader.h"
#include "text/reply/field.h"
#include "text/reply/lexer.h"

namespace stretto {
namespace {

using reply::CallEnd;
using reply::Marker;
using reply::Piece;

constexpr size_t kMaxCallStart = 64;  // Within so many bytes it shows whether a marker has opened a call.

// The text of a thought that the prompt leaves open. The prompt's last turn begins after the last special token that
// is not a marker.
std::optional<std::string> open_thought(const Tokenizer& tokenizer, const ReplySyntax& syntax,
                                        std::span<const Token> prompt) {
  reply::Lexer lexer(tokenizer, syntax, /*skip_special_tokens=*/false);
  const auto ends_turn = [&](Token token) { return tokenizer.is_special(token) && !lexer.is_marker(token); };
  std::optional<std::string> thought;
  for (auto at = std::find_if(prompt.rbegin(), prompt.rend(), ends_turn).base(); at != prompt.end(); ++at) {
    for (const Piece& piece : lexer.push(*at)) {
      if (thought) *thought += piece.shown;
      if (piece.marker == Marker::kThoughtOpen && !thought) thought = "";
      if (piece.marker == Marker::kThoughtClose) thought.reset();
    }
  }
  return thought;
}

}  // namespace

class ReplyParser::Machine {
 public:
  Machine(const Tokenizer& tokenizer, const ReplySyntax& syntax, std::span<const Token> prompt,
          const ReplyOptions& options)
      : syntax_(syntax),
        options_(options),
        lexer_(tokenizer, syntax, options.skip_special_tokens),
        parses_thoughts_(options.parse_reasoning && syntax.has_reasoning()),
        parses_calls_(options.tools != nullptr && syntax.has_tool_calls()),
        content_(options.stop, options.verbatim || (!parses_thoughts_ && !parses_calls_)),
        reasoning_({}, /*verbatim=*/false) {
    if (parses_calls_) reader_.emplace(*options.tools, syntax);
    const std::optional<std::string> thought =
        syntax.has_reasoning() ? open_thought(tokenizer, syntax, prompt) : std::nullopt;
    if (thought) resume_thought(*thought);
    if (!thought && options.continues_answer) content_.resume();
  }

  ReplyPart push(Token token, ReplyDelta& delta) {
    if (stopped()) return ReplyPart::kAnswer;
    content_.watch_for_stops(++tokens_ > options_.min_tokens);
    const bool follows_thought = std::exchange(thought_just_ended_, false);
    const std::optional<ReplyPart> before = open_part();
    for (const Piece& piece : lexer_.push(token)) {
      const bool is_gap = follows_thought && options_.verbatim && (piece.shown == "\n" || piece.shown == "\n\n");
      if (!is_gap && !stopped()) read(piece, delta);
    }
    // The blanks that set a thought or a call off count as part of it.
    if (const std::optional<ReplyPart> after = open_part()) return last_part_ = *after;
    if (!content_.at_marker()) return ReplyPart::kAnswer;
    return last_part_ = before.value_or(last_part_);
  }

  void finish(ReplyDelta& delta, bool was_cut) {
    if (stopped()) return;
    for (const Piece& piece : lexer_.finish()) read(piece, delta);
    if (call_) end_call(reader_->read(call_->body, was_cut ? CallEnd::kCut : CallEnd::kReply).calls, delta);
    if (was_cut) keep_drafts_as_thought(delta);
    add_calls(drafted_calls_, delta);
    end_label(delta);
    reasoning_.finish(delta.reasoning);
    content_.finish(delta.content);
  }

  bool stopped() const { return content_.stops().stopped() || has_enough_calls_; }
  const std::string& stop_string() const { return content_.stops().match(); }
  bool in_reasoning() const { return in_thought_; }

 private:
  struct OpenCall {
    std::string text;  // As it goes back if it is no call, from its marker on.
    std::string body;  // For the reader.
    bool has_marker = true;
    bool needs_known_name = false;  // Otherwise the client hears of a tool that does not exist, and can tell the model.
  };

  std::optional<ReplyPart> open_part() const {
    if (in_thought_ && parses_thoughts_) return ReplyPart::kThought;
    return call_ ? std::optional(ReplyPart::kToolCall) : std::nullopt;
  }

  void resume_thought(const std::string& text) {
    ReplyDelta seen;
    begin_thought(seen);
    if (!parses_thoughts_) return;
    write_thought(text, seen);
    const bool started = reasoning_.started();
    label_matched_ = 0;
    reasoning_ = reply::Field({}, /*verbatim=*/false);
    started ? reasoning_.resume() : reasoning_.note_marker(seen.reasoning);
  }

  void read(const Piece& piece, ReplyDelta& delta) {
    if (call_ && read_in_call(piece, delta)) return;
    in_thought_ ? read_in_thought(piece, delta) : read_in_content(piece, delta);
  }

  // A thought opens only before the answer. A call opens anywhere but in code or in an answer that is held to rules.
  void read_in_content(const Piece& piece, ReplyDelta& delta) {
    const std::string_view first = trim(piece.shown).substr(0, 1);
    const bool may_call = reader_ && !content_.in_code() && !(options_.held_to_rules && content_.started());
    if (piece.marker == Marker::kThoughtOpen && !content_.started()) {
      begin_thought(delta);
      if (!parses_thoughts_) content_.write(piece.shown, delta.content);
    } else if (may_call && piece.marker == Marker::kCallOpen) {
      call_ = {.text = piece.spelled, .needs_known_name = !content_.at_line_start()};
    } else if (may_call && syntax_.bare_json_calls && !content_.started() && piece.marker == Marker::kNone &&
               (first == "{" || first == "[")) {
      call_ = {.has_marker = false, .needs_known_name = true};
      read_in_call(piece, delta);
    } else {
      content_.write(options_.held_to_rules ? piece.spelled : piece.shown, delta.content);
    }
  }

  void begin_thought(ReplyDelta& delta) {
    in_thought_ = true;
    if (!parses_thoughts_) return;
    label_left_ = syntax_.thought_label;
    content_.note_marker(delta.content);
    reasoning_.note_marker(delta.reasoning);
  }

  // A call in a thought is a draft, unless the model ends its turn with it.
  void read_in_thought(const Piece& piece, ReplyDelta& delta) {
    in_thought_ = piece.marker != Marker::kThoughtClose;
    if (!parses_thoughts_) return content_.write(piece.shown, delta.content);
    if (reader_ && piece.marker == Marker::kCallOpen && !reasoning_.in_code()) {
      call_ = {.text = piece.spelled, .needs_known_name = true};
    } else if (!drafted_calls_.empty() && piece.marker == Marker::kNone && trim(piece.shown).empty()) {
      drafted_text_ += piece.shown;
    } else if (in_thought_) {
      keep_drafts_as_thought(delta);
      write_thought(piece.shown, delta);
    } else {
      keep_drafts_as_thought(delta);
      end_label(delta);
      reasoning_.note_marker(delta.reasoning);
      thought_just_ended_ = true;
    }
  }

  void keep_drafts_as_thought(ReplyDelta& delta) {
    drafted_calls_.clear();
    write_thought(std::exchange(drafted_text_, {}), delta);
  }

  void write_thought(std::string_view text, ReplyDelta& delta) {
    for (; !label_left_.empty() && text.starts_with(label_left_[0]); ++label_matched_) {
      label_left_.remove_prefix(1);
      text.remove_prefix(1);
    }
    if (!text.empty()) end_label(delta);
    reasoning_.write(text, delta.reasoning);
  }

  // What began like the label but is not all of it belongs to the thought.
  void end_label(ReplyDelta& delta) {
    if (!label_left_.empty()) reasoning_.write(syntax_.thought_label.substr(0, label_matched_), delta.reasoning);
    label_left_ = {};
    label_matched_ = 0;
  }

  // Returns false if the piece ended the call, and is still to be read. The end of a thought counts even in a string,
  // as it does for the grammar.
  bool read_in_call(const Piece& piece, ReplyDelta& delta) {
    if (in_thought_ && piece.marker == Marker::kThoughtClose) {
      end_call({}, delta);
      return false;
    }
    if (piece.marker == Marker::kCallOpen || piece.marker == Marker::kCallClose) {
      const reply::CallReader::Reading reading = reader_->read(call_->body, CallEnd::kMarker);
      if (!reading.ended_in_string) {
        if (piece.marker == Marker::kCallClose) call_->text += piece.spelled;
        end_call(reading.calls, delta);
        return piece.marker == Marker::kCallClose;
      }
    }
    const bool was_short = call_->body.size() < kMaxCallStart;
    call_->text += piece.spelled;
    call_->body += piece.marker == Marker::kStringQuote ? std::string{reply::kQuoteMark} : piece.spelled;
    if (was_short && !reader_->may_begin(call_->body, call_->has_marker)) end_call({}, delta);
    return true;
  }

  void end_call(const std::vector<ToolCall>& calls, ReplyDelta& delta) {
    const OpenCall call = *std::exchange(call_, std::nullopt);
    const auto is_known = [&](const ToolCall& read) { return reader_->has_tool(read.name); };
    const bool is_call = !calls.empty() && (!call.needs_known_name || std::ranges::all_of(calls, is_known));
    if (in_thought_) {
      drafted_text_ += call.text;
      drafted_calls_.insert(drafted_calls_.end(), calls.begin(), calls.end());
      if (!is_call) keep_drafts_as_thought(delta);
    } else if (is_call) {
      add_calls(calls, delta);
    } else {
      content_.write(call.text, delta.content);
    }
  }

  void add_calls(const std::vector<ToolCall>& calls, ReplyDelta& delta) {
    if (calls.empty() || stopped()) return;
    delta.tool_calls.insert(delta.tool_calls.end(), calls.begin(),
                            options_.several_calls ? calls.end() : calls.begin() + 1);
    has_enough_calls_ = !options_.several_calls;
    content_.note_marker(delta.content);
    reasoning_.note_marker(delta.reasoning);
  }

  const ReplySyntax syntax_;
  const ReplyOptions options_;
  reply::Lexer lexer_;
  const bool parses_thoughts_;
  const bool parses_calls_;
  std::optional<reply::CallReader> reader_;
  reply::Field content_;
  reply::Field reasoning_;

  int tokens_ = 0;
  ReplyPart last_part_ = ReplyPart::kAnswer;  // The latest thought or call.
  bool in_thought_ = false;
  bool thought_just_ended_ = false;
  std::string_view label_left_;  // The part of the thought's label that is still expected.
  size_t label_matched_ = 0;

  std::optional<OpenCall> call_;
  std::vector<ToolCall> drafted_calls_;  // The calls that the open thought ends with so far,
  std::string drafted_text_;             // and their text.
  bool has_enough_calls_ = false;
};

ReplyParser::ReplyParser(const Tokenizer& tokenizer, const ReplySyntax& syntax, std::span<const Token> prompt,
                         const ReplyOptions& options)
    : machine_(std::make_unique<Machine>(tokenizer, syntax, prompt, options)) {}

ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

ReplyPart ReplyParser::push(Token token, ReplyDelta& delta) { return machine_->push(token, delta); }
void ReplyParser::finish(ReplyDelta& delta, bool was_cut) { machine_->finish(delta, was_cut); }
bool ReplyParser::stopped() const { return machine_->stopped(); }
const std::string& ReplyParser::stop_string() const { return machine_->stop_string(); }
bool ReplyParser::in_reasoning() const { return machine_->in_reasoning(); }

}  // namespace stretto
