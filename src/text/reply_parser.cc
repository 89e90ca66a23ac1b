#include "text/reply_parser.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "text/reply/call_reader.h"
#include "text/reply/lexer.h"

namespace stretto {
namespace {

using reply::Marker;
using reply::Piece;

constexpr size_t kAbsent = std::string_view::npos;

struct ThoughtMarkup {
  std::string_view open, label, close;
};
constexpr std::array<ThoughtMarkup, 2> kThoughtMarkups = {{
    {"<|channel>", "thought", "<channel|>"},
    {"<think>", "", "</think>"},
}};

struct CallMarkup {
  std::string_view open, close, string_quote;
};
constexpr std::array<CallMarkup, 3> kCallMarkups = {{
    {"<|tool_call>", "<tool_call|>", "<|\"|>"},
    {"<tool_call>", "</tool_call>", ""},
    {"<|python_tag|>", "", ""},
}};

template <class Markup, size_t kCount>
Markup choose(const std::array<Markup, kCount>& markups, const Tokenizer& tokenizer, std::string_view chat_template) {
  for (const Markup& markup : markups) {
    if (chat_template.find(markup.open) != kAbsent) return markup;
  }
  for (const Markup& markup : markups) {
    if (tokenizer.find(markup.open)) return markup;
  }
  return {};
}

// Content or reasoning. Holds white space back until it is known whether it lies between words, where it stays, or
// between a marker and either end of the field, where it goes.
class Field {
 public:
  void write(std::string_view text, std::string& out) {
    const size_t end = text.find_last_not_of(kBlanks) + 1;
    if (end > 0) {
      held_ += text.substr(0, end);
      out.append(held_, at_marker_ && !started_ ? opening_blanks() : 0);
      held_.clear();
      started_ = true;
      at_marker_ = false;
    }
    held_ += text.substr(end);
  }

  void note_marker() { at_marker_ = true; }

  // For text that has been seen already, in the prompt.
  void forget_held() { held_.clear(); }

  void finish(std::string& out) {
    if (!at_marker_) out += held_;
    held_.clear();
  }

  bool started() const { return started_; }

 private:
  // A first line of its own keeps its indentation.
  size_t opening_blanks() const {
    const size_t word = held_.find_first_not_of(kBlanks);
    const size_t newline = held_.rfind('\n', word);
    return newline == kAbsent ? word : newline + 1;
  }

  std::string held_;
  bool started_ = false;
  bool at_marker_ = false;  // Whether only white space has come since the last marker.
};

}  // namespace

ReplySyntax ReplySyntax::detect(const Tokenizer& tokenizer, std::string_view chat_template_source) {
  const ThoughtMarkup thought = choose(kThoughtMarkups, tokenizer, chat_template_source);
  const CallMarkup call = choose(kCallMarkups, tokenizer, chat_template_source);
  return {.thought_open = std::string(thought.open),
          .thought_label = std::string(thought.label),
          .thought_close = std::string(thought.close),
          .call_open = std::string(call.open),
          .call_close = std::string(call.close),
          .string_quote = std::string(call.string_quote),
          .bare_json_calls = !call.open.empty() && call.close.empty()};
}

class ReplyParser::Machine {
 public:
  Machine(const Tokenizer& tokenizer, const ReplySyntax& syntax, std::span<const Token> prompt,
          const ReplyOptions& options)
      : syntax_(syntax),
        lexer_(tokenizer, syntax, options.skip_special_tokens, options.stop),
        parse_reasoning_(options.parse_reasoning && syntax.has_reasoning()) {
    if (syntax.has_reasoning()) resume_after(tokenizer, prompt);
    // Only now, so that a call in the prompt is not taken for the reply's.
    if (options.tools != nullptr && syntax.has_tool_calls()) calls_.emplace(*options.tools, syntax.string_quote);
  }

  ReplyPart push(Token token, ReplyDelta& delta) {
    const State before = state_;
    lexer_.push(token);
    drain(lexer_, delta);
    const State state = state_ == State::kContent ? before : state_;
    if (state == State::kCall) return ReplyPart::kToolCall;
    return state == State::kThought && parse_reasoning_ ? ReplyPart::kThought : ReplyPart::kAnswer;
  }

  void finish(ReplyDelta& delta) {
    lexer_.finish();
    drain(lexer_, delta);
    if (state_ == State::kCall) end_call(syntax_.call_close.empty(), "", delta);
    end_label(delta);
    reasoning_.finish(delta.reasoning);
    content_.finish(delta.content);
  }

  bool stopped() const { return lexer_.stopped(); }
  const std::string& stop_string() const { return lexer_.stop_string(); }
  bool in_reasoning() const { return state_ == State::kThought; }

 private:
  enum class State { kContent, kThought, kCall };

  // Reads the prompt's last turn, which begins after the last special token that is not a marker.
  void resume_after(const Tokenizer& tokenizer, std::span<const Token> prompt) {
    const auto ends_turn = [&](Token token) { return tokenizer.is_special(token) && !lexer_.is_marker(token); };
    reply::Lexer lexer(tokenizer, syntax_, false, {});
    ReplyDelta seen;
    for (auto at = std::find_if(prompt.rbegin(), prompt.rend(), ends_turn).base(); at != prompt.end(); ++at) {
      lexer.push(*at);
      drain(lexer, seen);
    }
    content_ = {};
    label_matched_ = 0;
    if (state_ == State::kThought) {
      reasoning_.forget_held();
    } else {
      reasoning_ = {};
    }
    if (state_ == State::kThought && parse_reasoning_) content_.note_marker();
  }

  void drain(reply::Lexer& lexer, ReplyDelta& delta) {
    while (const std::optional<Piece> piece = lexer.next()) {
      switch (state_) {
        case State::kContent: read_content(*piece, delta); break;
        case State::kThought: read_thought(*piece, delta); break;
        case State::kCall: read_call(*piece, delta); break;
      }
    }
  }

  void read_content(const Piece& piece, ReplyDelta& delta) {
    if (piece.marker == Marker::kThoughtOpen) {
      state_ = State::kThought;
      if (!parse_reasoning_) return write_content(piece.shown, delta);
      label_left_ = syntax_.thought_label;
      content_.note_marker();
      reasoning_.note_marker();
    } else if (calls_ && (piece.marker == Marker::kCallOpen || opens_bare_call(piece.shown))) {
      state_ = State::kCall;
      call_text_ = piece.spelled;
      call_body_begin_ = piece.marker == Marker::kCallOpen ? call_text_.size() : 0;
    } else {
      write_content(piece.shown, delta);
    }
  }

  // A call that the model drafts while thinking is part of the thought.
  void read_thought(const Piece& piece, ReplyDelta& delta) {
    const bool closes = piece.marker == Marker::kThoughtClose;
    if (closes) state_ = State::kContent;
    if (!parse_reasoning_) return write_content(piece.shown, delta);
    if (closes) {
      end_label(delta);
      return reasoning_.note_marker();
    }
    std::string_view text = piece.shown;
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

  void read_call(const Piece& piece, ReplyDelta& delta) {
    if (piece.marker == Marker::kCallClose) return end_call(true, piece.spelled, delta);
    if (piece.marker == Marker::kCallOpen) {
      end_call(syntax_.call_close.empty(), "", delta);
      return read_content(piece, delta);
    }
    call_text_ += piece.spelled;
  }

  void end_call(bool complete, std::string_view closing_marker, ReplyDelta& delta) {
    state_ = State::kContent;
    std::vector<ToolCall> calls;
    if (complete && calls_) calls = calls_->read(std::string_view(call_text_).substr(call_body_begin_));
    // Without a marker, only a tool's name tells a call from an answer in JSON.
    const auto is_known = [&](const ToolCall& call) { return calls_ && calls_->has_tool(call.name); };
    if (calls.empty() || (call_body_begin_ == 0 && !std::ranges::all_of(calls, is_known))) {
      return write_content(call_text_.append(closing_marker), delta);
    }
    delta.tool_calls.insert(delta.tool_calls.end(), calls.begin(), calls.end());
    content_.note_marker();
  }

  bool opens_bare_call(std::string_view text) const {
    const size_t first = text.find_first_not_of(kBlanks);
    return syntax_.bare_json_calls && !content_.started() && first != kAbsent && text[first] == '{';
  }

  void write_content(std::string_view text, ReplyDelta& delta) {
    if (parse_reasoning_ || calls_) {
      content_.write(text, delta.content);
    } else {
      delta.content += text;
    }
  }

  const ReplySyntax syntax_;
  reply::Lexer lexer_;
  const bool parse_reasoning_;
  std::optional<reply::CallReader> calls_;  // Empty if calls are not parsed.

  State state_ = State::kContent;
  Field content_;
  Field reasoning_;
  std::string_view label_left_;  // The part of the thought's label that is still expected.
  size_t label_matched_ = 0;
  std::string call_text_;  // The open call, from its marker on.
  size_t call_body_begin_ = 0;
};

ReplyParser::ReplyParser(const Tokenizer& tokenizer, const ReplySyntax& syntax, std::span<const Token> prompt,
                         const ReplyOptions& options)
    : machine_(std::make_unique<Machine>(tokenizer, syntax, prompt, options)) {}

ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

const std::string& ReplyParser::stop_string() const { return machine_->stop_string(); }
ReplyPart ReplyParser::push(Token token, ReplyDelta& delta) { return machine_->push(token, delta); }
void ReplyParser::finish(ReplyDelta& delta) { machine_->finish(delta); }
bool ReplyParser::stopped() const { return machine_->stopped(); }
bool ReplyParser::in_reasoning() const { return machine_->in_reasoning(); }

}  // namespace stretto
