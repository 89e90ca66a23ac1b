#include "text/jinja/parser.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "base/error.h"
#include "text/jinja/expression_parser.h"

namespace stretto::jinja {
namespace {

constexpr size_t kMaxSourceBytes = 1 << 20;

class Parser : ExpressionParser {
 public:
  Parser(std::string_view source, Program& program) : ExpressionParser(source, program) {}

  const Node* parse_template() { return parse_statements({}); }

 private:
  using Words = std::initializer_list<std::string_view>;

  // Stops before the name of the first tag that is among `closers`, or at the end if there are none.
  const Node* parse_statements(Words closers) {
    const Level level(*this);
    Nodes statements;
    while (true) {
      if (peek().kind == LexemeKind::kData) {
        statements.push_back(make(NodeKind::kOutput, {make_string(expect(LexemeKind::kData, "text"))}));
      } else if (take(LexemeKind::kOutputBegin)) {
        statements.push_back(make(NodeKind::kOutput, {parse_tuple()}));
        expect(LexemeKind::kOutputEnd, "'}}'");
      } else if (take(LexemeKind::kBlockBegin)) {
        if (std::ranges::any_of(closers, [&](std::string_view closer) { return at(closer); })) break;
        statements.push_back(parse_tag());
        expect(LexemeKind::kBlockEnd, "'%}'");
      } else {
        if (closers.size() > 0) fail_expecting(strformat("'{}'", *closers.begin()));
        break;
      }
    }
    return make(NodeKind::kBlock, std::move(statements));
  }

  // From the end of the opening tag.
  const Node* parse_body(Words closers) {
    take(":");
    expect(LexemeKind::kBlockEnd, "'%}'");
    return parse_statements(closers);
  }

  const Node* parse_closed_body(std::string_view closer) {
    const Node* body = parse_body({closer});
    expect(closer);
    return body;
  }

  const Node* parse_tag() {
    if (take("if")) return parse_if();
    if (take("for")) return parse_for();
    if (take("set")) return parse_set();
    if (take("macro")) return parse_macro();
    if (take("call")) return parse_call_block();
    if (take("with")) return parse_with();
    if (take("filter")) return make(NodeKind::kOutput, {parse_capture("endfilter", true)});
    if (take("generation")) return make(NodeKind::kScope, {parse_closed_body("endgeneration")});
    if (in_loop_ && take("break")) return make(NodeKind::kBreak);
    if (in_loop_ && take("continue")) return make(NodeKind::kContinue);
    fail_expecting("a tag that is allowed here");
  }

  const Node* parse_if() {
    Nodes branches;
    do {
      branches.push_back(parse_tuple(false));
      branches.push_back(parse_body({"endif", "elif", "else"}));
    } while (take("elif"));
    if (take("else")) branches.push_back(parse_body({"endif"}));
    expect("endif");
    return make(NodeKind::kIf, std::move(branches));
  }

  const Node* parse_for() {
    const Node* target = parse_targets(false);
    expect("in");
    const Node* iterable = parse_tuple(false);
    const Node* filter = take("if") ? parse_expression() : nullptr;
    const bool recursive = take("recursive");
    const bool was_in_loop = std::exchange(in_loop_, true);
    const Node* body = parse_body({"endfor", "else"});
    in_loop_ = was_in_loop && !recursive;
    const Node* otherwise = take("else") ? parse_body({"endfor"}) : nullptr;
    in_loop_ = was_in_loop;
    expect("endfor");
    Node* loop = make(NodeKind::kFor, {target, iterable, filter, body, otherwise});
    loop->recursive = recursive;
    return loop;
  }

  const Node* parse_set() {
    const Node* target = parse_targets(true);
    return make(NodeKind::kSet, {target, take("=") ? parse_tuple() : parse_capture("endset", take("|"))});
  }

  // A body's output, through the filters that the opening tag names.
  const Node* parse_capture(std::string_view closer, bool has_filter) {
    Node* capture = make(NodeKind::kCapture);
    const Node* value = capture;
    for (; has_filter; has_filter = take("|")) value = parse_filter(value);
    capture->children = {parse_closed_body(closer)};
    return value;
  }

  const Node* parse_targets(bool allows_attribute) {
    const Level level(*this);
    Nodes targets;
    do {
      if (!targets.empty() && (at("in") || at("=") || at(")"))) break;
      targets.push_back(parse_target(allows_attribute));
      if (targets.size() == 1 && !at(",")) return targets[0];
    } while (take(","));
    return make(NodeKind::kTuple, std::move(targets));
  }

  const Node* parse_target(bool allows_attribute) {
    if (take("(")) {
      const Node* targets = parse_targets(false);
      expect(")");
      return targets;
    }
    const Node* variable = make_variable(expect(LexemeKind::kName, "a name to assign to"));
    if (!allows_attribute || !take(".")) return variable;
    Node* attribute = make(NodeKind::kAttribute, {variable});
    attribute->name = expect(LexemeKind::kName, "the name of an attribute");
    return attribute;
  }

  const Node* parse_with() {
    Nodes children = {nullptr};
    while (peek().kind != LexemeKind::kBlockEnd) {
      if (children.size() > 1) expect(",");
      children.push_back(parse_targets(false));
      expect("=");
      children.push_back(parse_expression());
    }
    children[0] = parse_closed_body("endwith");
    return make(NodeKind::kScope, std::move(children));
  }

  // After the opening parenthesis.
  Nodes parse_parameters() {
    Nodes parameters;
    while (next_item(")", parameters.empty())) {
      Node* parameter = make_variable(expect(LexemeKind::kName, "the name of a parameter"));
      parameter->kind = NodeKind::kParameter;
      parameter->children = {take("=") ? parse_expression() : nullptr};
      parameters.push_back(parameter);
    }
    return parameters;
  }

  const Node* parse_closure(const std::string& name, Nodes parameters, std::string_view closer) {
    const int varargs_before = mentions(kVarargsSymbol);
    const int kwargs_before = mentions(kKwargsSymbol);
    const bool was_in_loop = std::exchange(in_loop_, false);
    parameters.insert(parameters.begin(), parse_closed_body(closer));
    in_loop_ = was_in_loop;
    Node* closure = make(NodeKind::kClosure, std::move(parameters));
    closure->name = name;
    closure->takes_varargs = mentions(kVarargsSymbol) > varargs_before;
    closure->takes_kwargs = mentions(kKwargsSymbol) > kwargs_before;
    return closure;
  }

  const Node* parse_macro() {
    const Node* variable = make_variable(expect(LexemeKind::kName, "the name of a macro"));
    expect("(");
    return make(NodeKind::kSet, {variable, parse_closure(variable->name, parse_parameters(), "endmacro")});
  }

  // The block becomes the argument `caller` of the call.
  const Node* parse_call_block() {
    Nodes parameters = take("(") ? parse_parameters() : Nodes();
    const Node* call = parse_expression();
    if (call->kind != NodeKind::kCall) fail_syntax(call->line, "a call block needs a call");
    Node* caller = make(NodeKind::kNamed, {parse_closure("caller", std::move(parameters), "endcall")});
    caller->name = "caller";
    Nodes operands = call->children;
    operands.push_back(caller);
    return make(NodeKind::kOutput, {make(NodeKind::kCall, std::move(operands))});
  }

  bool in_loop_ = false;
};

}  // namespace

Program parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    fail("the chat template is longer than the limit of {}", format_bytes(kMaxSourceBytes));
  }
  Program program;
  program.root = Parser(source, program).parse_template();
  return program;
}

}  // namespace stretto::jinja
