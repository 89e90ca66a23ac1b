#include "text/reply_syntax.h"

#include <array>
#include <cctype>

#include "text/tokenizer.h"

namespace stretto {
namespace {

constexpr size_t kAbsent = std::string_view::npos;

struct ThoughtMarkup {
  std::string_view open, label, close;
};
constexpr std::array<ThoughtMarkup, 3> kThoughtMarkups = {{
    {"<|channel>", "thought", "<channel|>"},
    {"<think>", "", "</think>"},
    {"[THINK]", "", "[/THINK]"},
}};

struct CallMarkup {
  std::string_view open, close;
  CallForm form = CallForm::kUnreadable;
};
constexpr std::array<CallMarkup, 4> kCallMarkups = {{
    {"<|tool_call>", "<tool_call|>", CallForm::kGemma},
    {"<tool_call>", "</tool_call>", CallForm::kHermes},
    {"<|python_tag|>", "", CallForm::kLlama},
    {"[TOOL_CALLS]", "", CallForm::kMistralList},
}};
constexpr CallMarkup kGeneralMarkup = {"<tool_call>", "</tool_call>", CallForm::kGeneral};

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

// Whether `tools` is a variable in one of the template's tags, and not a word of its prose or a member of a message.
bool reads_tools(std::string_view source) {
  constexpr std::string_view kName = "tools";
  const auto is_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  char quote = 0;
  bool in_tag = false;
  for (size_t at = 1; at + kName.size() < source.size(); ++at) {
    const std::string_view pair = source.substr(at - 1, 2);
    if (!in_tag) {
      in_tag = pair == "{{" || pair == "{%";
    } else if (quote != 0) {
      if (source[at] == quote) quote = 0;
      if (source[at] == '\\') ++at;
    } else if (source[at] == '"' || source[at] == '\'') {
      quote = source[at];
    } else if (source.substr(at).starts_with(kName) && !is_word(pair[0]) && pair[0] != '.' &&
               !is_word(source[at + kName.size()])) {
      return true;
    } else {
      in_tag = pair != "}}" && pair != "%}";
    }
  }
  return false;
}

}  // namespace

ReplySyntax ReplySyntax::detect(const Tokenizer& tokenizer, std::string_view chat_template_source) {
  const auto mentions = [&](std::string_view text) { return chat_template_source.find(text) != kAbsent; };
  const ThoughtMarkup thought = choose(kThoughtMarkups, tokenizer, chat_template_source);
  CallMarkup call = choose(kCallMarkups, tokenizer, chat_template_source);
  if (call.open.empty() && !reads_tools(chat_template_source)) call = kGeneralMarkup;
  if (call.form == CallForm::kHermes && mentions("<function=")) call.form = CallForm::kXml;
  if (call.form == CallForm::kHermes && mentions("<arg_key>"))
    call = {};  // GLM has the same markers around other text.
  if (call.form == CallForm::kMistralList && mentions("[ARGS]")) call.form = CallForm::kMistral;
  return {.thought_open = std::string(thought.open),
          .thought_label = std::string(thought.label),
          .thought_close = std::string(thought.close),
          .form = call.form,
          .call_open = std::string(call.open),
          .call_close = std::string(call.close),
          .string_quote = call.form == CallForm::kGemma ? "<|\"|>" : "",
          .arguments_open = call.form == CallForm::kMistral ? "[ARGS]" : "",
          .id_open = call.form == CallForm::kMistral && mentions("[CALL_ID]") ? "[CALL_ID]" : "",
          .bare_json_calls = call.form == CallForm::kLlama || call.form == CallForm::kGeneral};
}

}  // namespace stretto
