#include "grammar/reply_rules.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/json.h"
#include "grammar/schema.h"

namespace stretto::grammar {
namespace {

constexpr size_t kMaxSchemaBytes = size_t{1} << 20;

// Compact, spaced or indented as the model likes, but limited, so that it cannot stall in white space.
constexpr const char* kSpace = R"("" | " " | "  " | " "? "\r"? "\n" "\n"? (" "{0,40} | "\t"{1,10}))";

// Whether the name can stand unquoted in a call, and be read back.
bool is_plain_name(std::string_view name) {
  const auto unfit = [](unsigned char c) {
    return c < ' ' || std::string_view("<>{}").find(static_cast<char>(c)) != std::string_view::npos;
  };
  return !name.empty() && name.front() != ' ' && name.back() != ' ' && std::ranges::none_of(name, unfit);
}

// Runs `write` on a schema, and adds the schema's place in the request to a refusal.
template <class Write>
std::string at_place(const std::string& place, const Json& schema, Write write) {
  try {
    if (dump_json(schema).size() > kMaxSchemaBytes)
      reject("the schema is larger than {}", format_bytes(kMaxSchemaBytes));
    return write(schema);
  } catch (const Error& error) {
    throw_error(error.kind(), place + ": " + error.what());
  }
}

class ReplyWriter {
 public:
  explicit ReplyWriter(const CallSyntax& syntax)
      : syntax_(syntax),
        space_(rules_.add(kSpace)),
        json_{Strings(rules_, Quoting::kJson, literal("\"")), space_},
        gemma_{Strings(rules_, Quoting::kMarkers, literal(syntax.string_quote)), literal(""), /*bare_keys=*/true},
        bare_strings_(rules_, Quoting::kBare, literal("")) {}

  std::string write(const OutputConstraint& shape) {
    std::vector<std::string> replies;
    if (shape.schema != nullptr) {
      replies.push_back(at_place("response_format", *shape.schema,
                                 [this](const Json& schema) { return add_schema(rules_, json_, schema); }));
    }
    if (!shape.tools.empty()) replies.push_back(calls(shape));
    rules_.define("root", strformat(R"({} {} "\n"?)", space_, choice(replies)));
    return rules_.text();
  }

 private:
  std::string calls(const OutputConstraint& shape) {
    const Json no_parameters = {{"properties", Json::object()}};
    std::vector<std::string> bodies;
    for (const Json* tool : shape.tools) {
      const auto& name = tool->at("name").get_ref<const std::string&>();
      if (!is_plain_name(name)) reject("tools: a call cannot spell the name {}", dump_json(name.substr(0, 80)));
      const auto parameters = tool->find("parameters");
      const bool has_parameters = parameters != tool->end() && !parameters->is_null();
      bodies.push_back(at_place(strformat("the parameters of tool '{}'", name.substr(0, 80)),
                                has_parameters ? *parameters : no_parameters,
                                [&](const Json& schema) { return body(name, schema); }));
    }
    // Llama's marker is optional, and its one call runs to the end of the reply.
    if (syntax_.form == CallForm::kLlama) return strformat("{}? {}", literal(syntax_.open), choice(bodies));
    const std::string call =
        rules_.add(strformat("{} {} {}", literal(syntax_.open), choice(bodies), literal(syntax_.close)));
    return shape.several_calls ? strformat(R"({0} ("\n"? {0})*)", call) : call;
  }

  std::string body(const std::string& name, const Json& schema) {
    if (syntax_.form == CallForm::kGemma) return literal("call:" + name) + ' ' + add_arguments(rules_, gemma_, schema);
    if (syntax_.form == CallForm::kXml) return xml_body(name, schema);
    return strformat(R"({0} "{{" {0} "\"name\":" {0} {1} "," {0} "\"{2}\":" {0} {3} {0} "}}" {0})", space_,
                     json_.strings.exactly(name), syntax_.form == CallForm::kLlama ? "parameters" : "arguments",
                     add_arguments(rules_, json_, schema));
  }

  std::string xml_body(const std::string& name, const Json& schema) {
    std::string text = literal("\n<function=" + name + ">\n");
    for (const Parameter& parameter : add_parameters(rules_, json_, bare_strings_, schema)) {
      if (!is_plain_name(parameter.name))
        reject("a call cannot spell the name {}", dump_json(parameter.name.substr(0, 80)));
      text += strformat(" ({} {} {}){}", literal("<parameter=" + parameter.name + ">\n"), parameter.value,
                        literal("\n</parameter>\n"), parameter.required ? "" : "?");
    }
    return text + ' ' + literal("</function>\n");
  }

  const CallSyntax& syntax_;
  Rules rules_;
  std::string space_;
  Notation json_;
  Notation gemma_;
  Strings bare_strings_;
};

}  // namespace

std::string shape_key(const OutputConstraint& shape) {
  std::string key = strformat("{} {}", shape.several_calls, shape.schema != nullptr ? dump_json(*shape.schema) : "");
  for (const Json* tool : shape.tools) key += '\n' + dump_json(*tool);
  return key;
}

std::string write_reply_rules(const OutputConstraint& shape, const CallSyntax& syntax) {
  return ReplyWriter(syntax).write(shape);
}

}  // namespace stretto::grammar
