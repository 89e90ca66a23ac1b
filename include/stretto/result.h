// What a request gives back: events while it runs, and a result at its end.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace stretto {

enum class FinishReason { kStop, kLength, kRepetition, kCancelled };

// "stop", "length", "repetition" or "cancelled".
std::string_view to_string(FinishReason reason);

struct Candidate {
  int32_t id = 0;
  float logprob = 0;
};

// The part of a reply that a token belongs to. The markers around a thought or a call belong to it.
enum class ReplyPart { kAnswer, kThought, kToolCall };

struct OutputToken {
  int32_t id = 0;
  float logprob = 0;           // Before bias, penalties and temperature.
  std::vector<Candidate> top;  // The `top_logprobs` likeliest tokens at this position.
  ReplyPart part = ReplyPart::kAnswer;
};

struct ToolCall {
  std::string name;
  std::string arguments;  // JSON text.
};

// A reply, or a piece of one. The strings are whole UTF-8 characters.
struct Reply {
  std::string text;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
  std::vector<OutputToken> tokens;  // The stop token is among these, but not in the text.
};

// Neighbouring tokens of a draft that are in the same state.
struct DraftSpan {
  std::string text;  // Unsettled tokens show the model's present guess, or nothing if it has none.
  int tokens = 0;
  bool settled = false;
};

// The tokens after the reply so far that are not final yet: a canvas being denoised, or drafts about to be verified.
struct DraftFrame {
  std::vector<DraftSpan> spans;
  int step = 0;         // Denoising steps so far on this canvas.
  int total_steps = 0;  // The most that it may take; 0 for speculative drafts.
};

struct Event {
  Reply added;                      // What the reply grew by.
  std::optional<DraftFrame> frame;  // With `draft_frames`. Every event ends the frame before it.
};

using Statistic = std::variant<int64_t, double, bool, std::string>;

struct Result {
  std::vector<int32_t> prompt_token_ids;
  Reply reply;  // The sum of the events.
  FinishReason finish_reason = FinishReason::kStop;
  uint64_t seed = 0;
  std::map<std::string, Statistic> stats;  // docs/options.md lists them.

  // The same as one line of JSON, with the request's `id`, and log-probabilities if it asked for them.
  std::string json;

  // With `prompt_logprobs`: each token of the prompt after the first, given those before it.
  std::vector<OutputToken> prompt_logprobs;

  std::string stop_string;  // The one of the request's `stop` strings that ended the reply; empty if none did.
};

}  // namespace stretto
