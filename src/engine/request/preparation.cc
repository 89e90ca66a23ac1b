#include "engine/request/preparation.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "engine/request/option_table.h"
#include "engine/request/output_constraint.h"

namespace stretto {
namespace {

bool continues_answer(const PromptInput& input) {
  if (!input.continue_final_message) return false;
  const Json& content = member(input.messages->back(), "content");
  return content.is_string() ? !content.get_ref<const std::string&>().empty() : !content.empty();
}

// Free text may open a thought wherever the parser would see one. An answer that has rules may if thinking is on, and
// the prompt has not closed a thought already.
Thought thought_after(std::span<const Token> prompt, const TextFiles& text, const PromptInput& input, bool is_free) {
  const bool is_chat = input.messages != nullptr;
  if (!text.syntax.has_reasoning()) return Thought::kNone;
  if (ReplyParser(text.tokenizer, text.syntax, prompt, {}).in_reasoning()) return Thought::kOpen;
  if (continues_answer(input)) return Thought::kNone;
  if (is_free) return Thought::kMayOpen;
  const auto is_visible = [&](Token token) {
    return text.tokenizer.bytes(token).find_first_not_of(" \n") != std::string::npos;
  };
  const auto last = std::find_if(prompt.rbegin(), prompt.rend(), is_visible);
  const bool has_thought = last != prompt.rend() && *last == text.tokenizer.find(text.syntax.thought_close);
  const bool template_thinks =
      is_chat && text.chat_template->source().find(text.syntax.thought_open) != std::string::npos;
  return is_chat && !has_thought && input.enable_thinking.value_or(template_thinks) ? Thought::kMayOpen
                                                                                    : Thought::kNone;
}

}  // namespace

Preparer::Preparer(const TextFiles& text, const Target& target, int max_context, bool finds_stable_length)
    : text_(text),
      vocab_size_(target.traits().vocab_size),
      max_context_(max_context),
      finds_stable_length_(finds_stable_length),
      prompts_(text, target.vision() != nullptr ? &target.vision()->traits() : nullptr, vocab_size_, max_context),
      unbounded_prompts_(prompts_.without_limit()),
      grammars_(text.tokenizer, text.syntax, vocab_size_) {
  if (text.chat_template && !text.syntax.has_tool_calls()) {
    warn_once(
        "this chat template's syntax for tool calls is not known, so any calls will be left in the reply's text; "
        "--chat-template takes another template");
  }
}

std::vector<Token> Preparer::tokenize(const Request& request, const SlowStep& slow_step) const {
  return unbounded_prompts_.build(request.input, slow_step).tokens;
}

void Preparer::check_fit(const Prompt& prompt, const Request& request) const {
  const char* field = request.input.messages ? "messages" : "prompt";
  if (prompt.tokens.empty()) {
    reject_field(field, "the prompt is empty{}", request.input.messages ? ": the chat template rendered nothing" : "");
  }
  if (std::ssize(prompt.tokens) + std::min(request.settings.max_tokens, 1) > max_context_) {
    reject_long_prompt(field, strformat("the prompt has {} tokens, which leaves no room for a reply in a context of {}",
                                        prompt.tokens.size(), max_context_));
  }
  if (const auto given = std::ssize(request.settings.given); std::ssize(prompt.tokens) + given > max_context_) {
    reject_long_prompt(field,
                       strformat("the prompt has {} tokens, which leaves no room for a canvas of {} in a context of {}",
                                 prompt.tokens.size(), given, max_context_));
  }
  if (const Token largest = std::ranges::max(prompt.tokens); largest >= vocab_size_) {
    reject_field(field, "the tokenizer gave token {}, outside the model's vocabulary of {}", largest, vocab_size_);
  }
}

PreparedRequest Preparer::prepare(Request request, const SlowStep& slow_step) const {
  const PromptInput& input = request.input;
  Prompt prompt = prompts_.build(input, slow_step);
  prompt.cache_salt = request.cache_salt;
  for (const OptionGroup* group : option_groups()) {
    if (group->steps.prepare != nullptr) group->steps.prepare(text_, request, prompt);
  }
  check_fit(prompt, request);
  const int size = static_cast<int>(prompt.tokens.size());
  request.settings.max_tokens = std::min(request.settings.max_tokens, max_context_ - size);

  const OutputConstraint constraint = constraint_in_syntax(input, text_.syntax);
  if (!constraint.is_free() && (request.settings.stop_tokens.empty() || !request.settings.ends_at_stop_token)) {
    reject_field(request.ignore_eos ? "ignore_eos" : "eos_early_stop",
                 "structured output must end at a stop token, so it needs eos_early_stop and refuses ignore_eos");
  }
  const bool has_rules = constraint.answer != OutputConstraint::Answer::kAnything;
  if (has_rules || input.min_tokens > 0 || input.thinking_budget) {
    if (!request.settings.given.empty()) {
      reject("a given canvas cannot be used with calls that are enforced, min_tokens or thinking_budget");
    }
    if (has_rules) slow_step();
    const Thought thought = thought_after(prompt.tokens, text_, input, constraint.is_free());
    prompt.grammar = reading_field(constraint.definition != nullptr ? constraint.field : "tools", [&] {
      return grammars_.compile(constraint, {thought, input.min_tokens, input.thinking_budget});
    });
  }
  ReplyOptions reply{
      .skip_special_tokens = request.skip_special_tokens,
      .stop = request.stop,
      .min_tokens = input.min_tokens,
      .parse_reasoning = input.messages != nullptr,
      .tools = constraint.tools.empty() ? nullptr : input.tools.get(),
      .several_calls = constraint.several_calls || !constraint.is_free(),  // Else the rules end the reply.
      .continues_answer = continues_answer(input),
      .held_to_rules = !constraint.is_free(),
      .verbatim = constraint.is_verbatim()};
  const int stable_length = finds_stable_length_ ? prompts_.stable_length(input, prompt) : size;
  return {std::move(request), std::move(prompt), std::move(reply), stable_length};
}

}  // namespace stretto
