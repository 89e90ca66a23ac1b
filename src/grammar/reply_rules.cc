#include "grammar/reply_rules.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "grammar/regex/regex.h"
#include "grammar/schema/schema.h"

namespace stretto::grammar {
namespace {

using Answer = OutputConstraint::Answer;

constexpr size_t kMaxSchemaBytes = size_t{1} << 20;

// Compact, spaced or indented as the model likes, but limited, so that it cannot stall in white space.
constexpr const char* kSpace = R"(| |  | ?\r?\n\n?( {0,40}|\t{1,10}))";

// Whether the name can stand unquoted in a call, and be read back.
bool is_plain_name(std::string_view name) {
  const auto unfit = [](unsigned char c) {
    return c < ' ' || std::string_view("<>{}").find(static_cast<char>(c)) != std::string_view::npos;
  };
  return !name.empty() && name.front() != ' ' && name.back() != ' ' && std::ranges::none_of(name, unfit);
}

bool is_strict(const Json* tool) { return tool->value("strict", Json()) == true; }

// Runs `write`, and adds to a refusal the field and the place in the request that it is about.
template <class Write>
auto at_place(const std::string& field, const std::string& place, const Json& definition, Write write) {
  try {
    if (dump_json(definition).size() > kMaxSchemaBytes) reject("it is larger than {}", format_bytes(kMaxSchemaBytes));
    return write();
  } catch (const Error& error) {
    throw Error(error.kind(), place + ": " + error.what(), field);
  }
}

class ReplyWriter {
 public:
  ReplyWriter(const OutputConstraint& constraint, const ReplySyntax& syntax, const MarkerTexts& markers)
      : constraint_(constraint),
        syntax_(syntax),
        rules_(markers),
        space_(regex(kSpace, Encoding::kBytes)),
        json_{Strings(rules_, Quoting::kJson, "\""), space_},
        gemma_{Strings(rules_, Quoting::kMarkers, syntax.string_quote), literal(""), /*bare_keys=*/true},
        bare_strings_(rules_, Quoting::kBare, "") {}

  Graph write() && {
    if (constraint_.answer == Answer::kFreeText) return std::move(rules_).finish(text_with_calls());
    std::vector<std::string> replies;
    if (constraint_.answer != Answer::kNone) {
      replies.push_back(
          at_place(constraint_.field, constraint_.field, *constraint_.definition, [this] { return answer(); }));
    }
    if (!constraint_.tools.empty()) {
      const std::string call = one_call();
      const std::string more = takes_more_calls() ? strformat(R"( ("\n"? {})*)", call) : "";
      const std::string bare = syntax_.form == CallForm::kLlama ? " | " + body_ : "";
      replies.push_back(strformat(R"({} ({}{}{}) "\n"?)", space_, call, more, bare));
    }
    return std::move(rules_).finish(choice(replies));
  }

 private:
  std::string regex(const std::string& source, Encoding encoding) {
    const auto make = [&](Terms& terms) { return read_regex(terms, source, Anchoring::kWhole); };
    const std::optional<std::string> rule = rules_.terminal(rules_.language("whole " + source, make), {encoding});
    if (!rule) reject("it matches no text");
    return *rule;
  }

  std::string answer() {
    const Json& definition = *constraint_.definition;
    if (constraint_.answer == Answer::kRegex) return regex(definition.get<std::string>(), Encoding::kUtf8);
    if (constraint_.answer == Answer::kSchema) {
      return strformat(R"({} {} "\n"?)", space_, add_schema(rules_, json_, {definition}));
    }
    std::vector<std::string> options;
    for (const Json& option : definition) {
      const auto& text = option.get_ref<const std::string&>();
      if (std::ranges::any_of(text, [](unsigned char c) { return c <= kOpaque; })) reject("it has a control character");
      options.push_back(literal(text));
    }
    return choice(options);
  }

  // The forms that have a list hold all their calls in one, and Llama's one call runs to the end of the reply.
  bool takes_more_calls() const {
    return constraint_.several_calls && syntax_.form != CallForm::kLlama && syntax_.form != CallForm::kMistralList;
  }

  // Text that ReplyParser would not take for a call.
  std::string free_text() {
    const bool calls = !constraint_.tools.empty();
    const auto make = [&](Terms& terms) {
      const auto pattern = [&](const char* source) { return read_regex(terms, source, Anchoring::kWhole); };
      const Terms::Term before = calls ? pattern(R"(|[^]*[^`])") : Terms::kAnything;
      Terms::Term call = terms.concat(before, terms.bytes(syntax_.call_open));
      if (syntax_.bare_json_calls) {
        Terms::Term names = Terms::kNothing;
        for (const std::string& name : constraint_.tool_names) names = terms.either(names, terms.bytes(name));
        call = terms.either(
            call, terms.concat(pattern(R"(\s*[\[{][^]*name["':\s]+)"), terms.concat(names, pattern("[\"']"))));
      }
      return terms.complement(terms.concat(call, Terms::kAnything));
    };
    const Json key = Json::array({"free text", calls, syntax_.bare_json_calls ? Json(constraint_.tool_names) : Json()});
    return rules_.terminal(rules_.language(dump_json(key), make), {Encoding::kBytes}).value_or("");
  }

  std::string text_with_calls() {
    std::string text = free_text();
    if (constraint_.tools.empty()) return text;
    const std::string call = one_call();
    const std::string after = syntax_.call_close.empty() ? "" : ' ' + text;
    const std::string bare = syntax_.bare_json_calls ? strformat(" | {} {}", space_, body_) : "";
    return strformat("{} ({}{}){}{}", text, call, after, takes_more_calls() ? '*' : '?', bare);
  }

  // With its markers. It also sets `body_`.
  std::string one_call() {
    std::vector<const Json*> tools = constraint_.tools;
    // Strict tools get the first claim on the limit of work.
    std::stable_partition(tools.begin(), tools.end(), is_strict);
    std::vector<std::string> options;
    for (const Json* tool : tools) {
      if (const std::optional<std::string> option = call_of(*tool)) options.push_back(rules_.add(*option));
    }
    if (options.empty()) reject_field("tools", "tools: a call cannot spell the name of any of them");
    body_ = rules_.add(choice(options));
    const CallForm form = syntax_.form;
    if (form != CallForm::kGemma && form != CallForm::kXml && form != CallForm::kMistral) {
      const std::string type =
          form == CallForm::kLlama ? strformat(R"(("\"type\":" {0} "\"function\"," {0})?)", space_) : "";
      const std::string object =
          rules_.add(strformat(R"("{{" {0} {1} "\"name\":" {0} {2} {0} "}}" {0})", space_, type, body_));
      const std::string list = strformat(R"("[" {0} {1} {2} "]" {0})", space_, object,
                                         constraint_.several_calls ? strformat(R"(("," {} {})*)", space_, object) : "");
      body_ = rules_.add(form == CallForm::kMistralList ? list
                         : form == CallForm::kGeneral   ? list + " | " + object
                                                        : object);
      return rules_.add(
          strformat("{} {} {} {}", literal(syntax_.call_open), space_, body_, literal(syntax_.call_close)));
    }
    return rules_.add(strformat("{} {} {}", literal(syntax_.call_open), body_, literal(syntax_.call_close)));
  }

  // From the tool's name to the end of its arguments. A tool that is not strict never fails the request.
  std::optional<std::string> call_of(const Json& tool) {
    static const Json no_parameters = {{"properties", Json::object()}};
    const auto& name = tool.at("name").get_ref<const std::string&>();
    const auto given = tool.find("parameters");
    const Schema schema{given == tool.end() || given->is_null() ? no_parameters : *given, is_strict(&tool)};
    if (!is_plain_name(name)) {
      if (schema.strict) reject_field("tools", "tools: a call cannot spell the name {}", dump_json(name.substr(0, 80)));
      return std::nullopt;
    }
    std::string written;
    try {
      written = at_place("tools", strformat("the parameters of tool '{}'", name.substr(0, 80)), schema.json,
                         [&] { return arguments(schema); });
    } catch (const Error&) {
      if (schema.strict) throw;
      written = any_arguments();
    }
    switch (syntax_.form) {
      case CallForm::kGemma: return literal("call:" + name) + ' ' + written;
      case CallForm::kXml:
        return literal("\n<function=" + name + ">\n") + ' ' + written + ' ' + literal("</function>\n");
      case CallForm::kMistral: return literal(name) + mistral_id() + literal(syntax_.arguments_open) + ' ' + written;
      default:
        return strformat(R"({1} "," {0} "\"{2}\":" {0} {3}{4})", space_, literal(dump_json(name)),
                         syntax_.form == CallForm::kLlama ? "parameters" : "arguments", written, mistral_id());
    }
  }

  // Some of Mistral's models write an id for each call.
  std::string mistral_id() const {
    if (syntax_.form == CallForm::kMistralList)
      return strformat(R"( ("," {0} "\"id\":" {0} "\"" [A-Za-z0-9]{{9}} "\"")?)", space_);
    return syntax_.id_open.empty() ? " " : strformat(" ({} [A-Za-z0-9]{{9}})? ", literal(syntax_.id_open));
  }

  std::string xml_parameter(const std::string& name, const std::string& value) {
    return strformat(R"(("<parameter=" {} ">\n" {} "\n</parameter>\n"))", name, value);
  }

  std::string arguments(const Schema& schema) {
    if (syntax_.form != CallForm::kXml)
      return add_arguments(rules_, syntax_.form == CallForm::kGemma ? gemma_ : json_, schema);
    std::string text = literal("");
    for (const Parameter& parameter : add_parameters(rules_, json_, bare_strings_, schema)) {
      if (!is_plain_name(parameter.name))
        reject("a call cannot spell the name {}", dump_json(parameter.name.substr(0, 80)));
      text += ' ' + xml_parameter(literal(parameter.name), parameter.value) + (parameter.required ? "" : "?");
    }
    return text;
  }

  std::string any_arguments() {
    if (syntax_.form == CallForm::kXml) return xml_parameter(R"([A-Za-z0-9_.\-]+)", bare_strings_.any()) + '*';
    return add_any_object(rules_, syntax_.form == CallForm::kGemma ? gemma_ : json_);
  }

  const OutputConstraint& constraint_;
  const ReplySyntax& syntax_;
  Rules rules_;
  std::string space_;
  Notation json_;
  Notation gemma_;
  Strings bare_strings_;
  std::string body_;  // What stands between a call's markers.
};

}  // namespace

std::string constraint_key(const OutputConstraint& constraint) {
  std::string key = strformat("{} {} {} {}", static_cast<int>(constraint.answer), constraint.several_calls,
                              dump_json(constraint.tool_names),
                              constraint.definition != nullptr ? dump_json(*constraint.definition) : "");
  for (const Json* tool : constraint.tools) key += '\n' + dump_json(*tool);
  return key;
}

Graph write_reply_rules(const OutputConstraint& constraint, const ReplySyntax& syntax, const MarkerTexts& markers) {
  if (constraint.answer != Answer::kGrammar) return ReplyWriter(constraint, syntax, markers).write();
  const Json& gbnf = *constraint.definition;
  return at_place(constraint.field, constraint.field, gbnf, [&] { return read_gbnf(gbnf.get<std::string>()); });
}

}  // namespace stretto::grammar
