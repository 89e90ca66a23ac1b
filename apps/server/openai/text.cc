// /v1/completions.

#include <algorithm>
#include <climits>
#include <utility>
#include <vector>

#include "base/format.h"
#include "server/openai/choices_format.h"
#include "server/openai/openai.h"
#include "server/openai/shapes.h"
#include "server/wire/common_fields.h"

namespace stretto::server {
namespace {

int64_t count_characters(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; });
}

// The four lists of a choice's `logprobs`, which have an element for each token.
class TokenLists {
 public:
  // `offset` counts the characters of the choice's text before the next token.
  TokenLists(const EngineCore& engine, int64_t& offset) : engine_(engine), offset_(offset) {}

  // The first token of a prompt has no log-probability.
  void add_unscored(int32_t id) { add(id, nullptr, nullptr); }

  void add(std::span<const OutputToken> tokens) {
    for (const OutputToken& token : tokens) {
      Json top = Json::object();
      for (const Candidate& other : token.top) top.emplace(text_of(other.id), wire_logprob(other.logprob));
      top.emplace(text_of(token.id), wire_logprob(token.logprob));
      add(token.id, wire_logprob(token.logprob), std::move(top));
    }
  }

  Json release() && {
    return {{"tokens", std::move(tokens_)},
            {"token_logprobs", std::move(logprobs_)},
            {"text_offset", std::move(offsets_)},
            {"top_logprobs", std::move(tops_)}};
  }

 private:
  std::string text_of(int32_t id) const { return token_text(engine_.token_bytes(id)); }

  void add(int32_t id, Json logprob, Json top) {
    tokens_.emplace_back(text_of(id));
    logprobs_.push_back(std::move(logprob));
    tops_.push_back(std::move(top));
    offsets_.emplace_back(std::max<int64_t>(offset_, 0));
    offset_ += count_characters(engine_.token_bytes(id));
  }

  const EngineCore& engine_;
  int64_t& offset_;
  Json::array_t tokens_, logprobs_, tops_, offsets_;
};

class TextFormat final : public ChoicesFormat {
 public:
  // `echoed` is empty, or has each prompt: its text, or null if it came as token ids.
  TextFormat(const CallContext& context, const ChoicesOptions& options, std::vector<JsonRef> echoed)
      : ChoicesFormat(context, options, "text_completion"), echoed_(std::move(echoed)) {}

  // A prompt's log-probabilities come first but are known only with the result, so such a choice is one chunk.
  void add(const Outcome& outcome, int choice, const Event& event, EventStream& out) override {
    if (!scores_prompt()) ChoicesFormat::add(outcome, choice, event, out);
  }

  void end_choice(const Outcome& outcome, int choice, EventStream& out) override {
    send_last(outcome, choice, scores_prompt() ? outcome.results[choice]->reply : Reply(), out);
  }

 private:
  bool scores_prompt() const { return !echoed_.empty() && options().logprobs; }

  void write_content(const Outcome& outcome, int choice, const Reply& reply, bool first, Json& out) override {
    const std::span<const int32_t> prompt = outcome.prompts[choice];
    std::string echo;
    if (first && !echoed_.empty()) {
      const JsonRef& text = echoed_[choice / options().choices_per_prompt];
      echo = text ? text->get<std::string>() : engine().detokenize(prompt);
    }
    out["text"] = echo + reply.text;
    out["logprobs"] = nullptr;
    if (!options().logprobs) return;

    int64_t& offset = offsets_[choice];
    TokenLists lists(engine(), offset);
    if (scores_prompt()) {
      // The tokenizer may have put a BOS token or a space in front, which the echoed text lacks.
      offset = count_characters(echo);
      for (const int32_t id : prompt) offset -= count_characters(engine().token_bytes(id));
      lists.add_unscored(prompt.front());
      lists.add(outcome.results[choice]->prompt_logprobs);
    }
    lists.add(reply.tokens);
    out["logprobs"] = std::move(lists).release();
  }

  std::vector<JsonRef> echoed_;
  std::array<int64_t, kMaxChoices> offsets_{};
};

// Each is text or a list of token ids.
Json::array_t take_prompts(Fields& fields, int most) {
  Json given = fields.take(fields.has("prompt") ? "prompt" : "prompt_token_ids");
  if (given.is_null()) fields.refuse("prompt", "is required");
  Json::array_t prompts;
  if (given.is_array() && !given.empty() && !given.front().is_number()) {
    prompts = std::move(given.get_ref<Json::array_t&>());
  } else {
    prompts.push_back(std::move(given));
  }
  if (!std::ranges::all_of(prompts, [](const Json& one) { return one.is_string() || one.is_array(); })) {
    fields.refuse("prompt", "must be text, a list of token ids, or a list of either");
  }
  if (std::ssize(prompts) > most) {
    fields.refuse("prompt",
                  strformat("has {} prompts; with this n, one request takes at most {}", prompts.size(), most));
  }
  return prompts;
}

// Here `logprobs` is the number of alternatives. Some clients send the chat route's boolean all the same.
void read_logprobs(Fields& fields) {
  if (fields.peek("logprobs").is_boolean()) return;
  if (const auto alternatives = fields.take_count("logprobs", 0, INT_MAX)) {
    fields.set("logprobs", true);
    fields.set_default("top_logprobs", *alternatives);
  }
}

// The options are read once, and shared by all prompts.
Request with_prompt(Request request, Json prompt, int first_choice) {
  request.input.text = request.input.token_ids = nullptr;
  JsonRef& input = prompt.is_string() ? request.input.text : request.input.token_ids;
  input = std::make_shared<Json>(std::move(prompt));
  // Equal prompts must not give equal samples unless the client asked for a seed.
  if (!request.seed) request.settings.sampling.seed += first_choice;
  return request;
}

}  // namespace

Call read_text_call(Fields fields, const CallContext& context) {
  ChoicesOptions options = read_choices_options(fields, context.max_choices);
  Json::array_t prompts = take_prompts(fields, context.max_choices / options.choices_per_prompt);
  read_logprobs(fields);

  // The engine generates nothing only for a request that scores its prompt.
  const bool echo = fields.take_flag("echo");
  const bool scores_for_echo =
      echo && !fields.has("prompt_logprobs") &&
      (fields.peek("logprobs") == true || fields.has("top_logprobs") || fields.peek("max_tokens") == 0);
  if (scores_for_echo)
    fields.set("prompt_logprobs", fields.has("top_logprobs") ? fields.peek("top_logprobs") : Json(0));

  Call call{.choices_per_prompt = options.choices_per_prompt, .stream = options.stream};
  const char* input_name = prompts.front().is_string() ? "prompt" : "prompt_token_ids";
  const Request first = read_request(context.engine, std::move(fields), input_name, std::move(prompts.front()));
  call.requests.push_back(first);
  for (int index = 1; index < std::ssize(prompts); ++index) {
    call.requests.push_back(with_prompt(first, std::move(prompts[index]), index * options.choices_per_prompt));
  }

  options.logprobs = first.logprobs;
  if (!scores_for_echo) options.prompt_logprobs = first.settings.prompt_logprobs;
  if (echo && first.logprobs && !first.settings.prompt_logprobs) {
    throw HttpError(400, "echo with logprobs needs prompt_logprobs, which this request does not get", "echo");
  }
  std::vector<JsonRef> echoed;
  if (echo) {
    for (const Request& request : call.requests) echoed.push_back(request.input.text);
  }
  call.format = std::make_unique<TextFormat>(context, options, std::move(echoed));
  return call;
}

}  // namespace stretto::server
