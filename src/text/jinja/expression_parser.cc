#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "base/decimal.h"
#include "base/error.h"
#include "text/jinja/builtins.h"

namespace stretto::jinja {
namespace {

constexpr int kMaxNesting = 200;     // Of brackets and blocks, which the parser recurses into.
constexpr int kMaxTreeHeight = 500;  // A chain such as a + b + c adds height without nesting.
constexpr size_t kMaxQuotedBytes = 40;

struct Infix {
  std::string_view spelling;
  Operator operation;
  int precedence;
};

constexpr int kComparison = 0;

// Unlike Python's, Jinja's ** groups from the left and binds less tightly than a sign.
constexpr Infix kInfixes[] = {
    {"==", Operator::kEqual, kComparison},
    {"!=", Operator::kNotEqual, kComparison},
    {"<", Operator::kLess, kComparison},
    {"<=", Operator::kLessOrEqual, kComparison},
    {">", Operator::kGreater, kComparison},
    {">=", Operator::kGreaterOrEqual, kComparison},
    {"in", Operator::kIn, kComparison},
    {"not", Operator::kNotIn, kComparison},
    {"+", Operator::kAdd, 1},
    {"-", Operator::kSubtract, 1},
    {"~", Operator::kConcatenate, 2},
    {"*", Operator::kMultiply, 3},
    {"/", Operator::kDivide, 3},
    {"//", Operator::kFloorDivide, 3},
    {"%", Operator::kModulo, 3},
    {"**", Operator::kPower, 4},
};

bool is_word(const Lexeme& lexeme) {
  return lexeme.kind == LexemeKind::kName || lexeme.kind == LexemeKind::kPunctuation;
}

const Infix* find_infix(const Lexeme& lexeme) {
  const Infix* found = std::ranges::find(kInfixes, lexeme.text, &Infix::spelling);
  return is_word(lexeme) && found != std::end(kInfixes) ? found : nullptr;
}

}  // namespace

ExpressionParser::Level::Level(ExpressionParser& parser) : parser_(parser) {
  if (++parser.depth_ > kMaxNesting) {
    fail_syntax(parser.peek().line, strformat("nested deeper than the limit of {} levels", kMaxNesting));
  }
}

ExpressionParser::ExpressionParser(std::string_view source, Program& program)
    : program_(program), lexemes_(lex(source)), mentions_(program.symbols.size()) {
  for (const std::string& name : program.symbols) symbols_.emplace(name, symbols_.size());
}

const Lexeme& ExpressionParser::peek(size_t ahead) const {
  return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)];
}

bool ExpressionParser::at(std::string_view word, size_t ahead) const {
  return is_word(peek(ahead)) && peek(ahead).text == word;
}

bool ExpressionParser::take(std::string_view word) { return at(word) && take(peek().kind); }

bool ExpressionParser::take(LexemeKind kind) {
  if (peek().kind != kind) return false;
  ++next_;
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!take(word)) fail_expecting(strformat("'{}'", word));
}

const std::string& ExpressionParser::expect(LexemeKind kind, std::string_view description) {
  const Lexeme& lexeme = peek();
  if (!take(kind)) fail_expecting(description);
  return lexeme.text;
}

void ExpressionParser::fail_expecting(std::string_view description) const {
  const Lexeme& found = peek();
  const bool quotable = found.kind != LexemeKind::kString && found.text.size() <= kMaxQuotedBytes;
  fail_syntax(found.line, strformat("expected {}, found {}", description,
                                    found.kind == LexemeKind::kEnd ? "the end"
                                    : quotable                     ? strformat("'{}'", found.text)
                                                                   : "other text"));
}

bool ExpressionParser::next_item(std::string_view closing, bool is_first) {
  if (!is_first && !at(closing) && !take(",")) fail_expecting(strformat("',' or '{}'", closing));
  return !take(closing);
}

Node* ExpressionParser::make(NodeKind kind, Nodes children) {
  Node& node = program_.nodes.emplace_back(Node{.kind = kind, .line = lexemes_[next_ == 0 ? 0 : next_ - 1].line});
  node.children = std::move(children);
  for (const Node* child : node.children) {
    if (child != nullptr) node.height = std::max(node.height, child->height + 1);
  }
  if (node.height > kMaxTreeHeight) {
    fail_syntax(node.line, strformat("an expression chains more than the limit of {} operations", kMaxTreeHeight));
  }
  return &node;
}

const Node* ExpressionParser::make_constant(const Value& value) {
  Node* node = make(NodeKind::kConstant);
  node->constant = value;
  return node;
}

Node* ExpressionParser::make_string(std::string text) {
  Node* node = make(NodeKind::kConstant);
  node->name = std::move(text);
  node->constant = Text(node->name);
  return node;
}

Node* ExpressionParser::make_variable(const std::string& name) {
  const auto [entry, is_new] = symbols_.emplace(name, symbols_.size());
  if (is_new) {
    program_.symbols.push_back(name);
    mentions_.push_back(0);
  }
  Node* node = make(NodeKind::kVariable);
  node->name = name;
  node->symbol = entry->second;
  ++mentions_[node->symbol];
  return node;
}

const Node* ExpressionParser::parse_tuple(bool with_conditional) {
  Nodes items;
  do {
    const bool ends = at(")") || peek().kind == LexemeKind::kBlockEnd || peek().kind == LexemeKind::kOutputEnd;
    if (ends && !items.empty()) break;
    items.push_back(with_conditional ? parse_expression() : parse_or());
    if (items.size() == 1 && !at(",")) return items[0];
  } while (take(","));
  return make(NodeKind::kTuple, std::move(items));
}

const Node* ExpressionParser::parse_expression() {
  const Level level(*this);
  const Node* value = parse_or();
  while (take("if"))
    value = make(NodeKind::kConditional, {parse_or(), value, take("else") ? parse_expression() : nullptr});
  return value;
}

const Node* ExpressionParser::parse_or() {
  const Node* left = parse_and();
  while (take("or")) left = make(NodeKind::kOr, {left, parse_and()});
  return left;
}

const Node* ExpressionParser::parse_and() {
  const Node* left = parse_not();
  while (take("and")) left = make(NodeKind::kAnd, {left, parse_not()});
  return left;
}

const Node* ExpressionParser::parse_not() {
  if (!take("not")) return parse_comparisons();
  const Level level(*this);
  return make(NodeKind::kNot, {parse_not()});
}

const Node* ExpressionParser::parse_comparisons() {
  Nodes chain = {parse_binary(kComparison + 1)};
  while (const Infix* infix = find_infix(peek())) {
    ++next_;
    if (infix->operation == Operator::kNotIn) expect("in");
    Node* comparand = make(NodeKind::kComparand, {parse_binary(kComparison + 1)});
    comparand->operation = infix->operation;
    chain.push_back(comparand);
  }
  return chain.size() == 1 ? chain[0] : make(NodeKind::kComparisons, std::move(chain));
}

const Node* ExpressionParser::parse_binary(int min_precedence) {
  const Node* left = parse_filters(parse_unary());
  for (const Infix* infix = find_infix(peek()); infix && infix->precedence >= min_precedence;
       infix = find_infix(peek())) {
    ++next_;
    Node* binary = make(NodeKind::kBinary, {left, parse_binary(infix->precedence + 1)});
    binary->operation = infix->operation;
    left = binary;
  }
  return left;
}

const Node* ExpressionParser::parse_unary() {
  const bool negative = take("-");
  if (!negative && !take("+")) return parse_postfix(parse_primary());
  const Level level(*this);
  return make(negative ? NodeKind::kNegative : NodeKind::kPositive, {parse_unary()});
}

const Node* ExpressionParser::parse_filters(const Node* subject) {
  while (true) {
    if (take("|")) {
      subject = parse_filter(subject);
    } else if (take("is")) {
      subject = take("not") ? make(NodeKind::kNot, {parse_test(subject)}) : parse_test(subject);
    } else if (take("(")) {
      subject = parse_call(subject);
    } else {
      return subject;
    }
  }
}

const Node* ExpressionParser::parse_filter(const Node* subject) {
  const std::string& name = expect(LexemeKind::kName, "the name of a filter");
  Nodes operands = {subject};
  if (take("(")) parse_arguments(operands);
  Node* filter = make(NodeKind::kFilter, std::move(operands));
  filter->name = name;
  filter->builtin = find_filter(name);
  return filter;
}

const Node* ExpressionParser::parse_test(const Node* subject) {
  const std::string& name = expect(LexemeKind::kName, "the name of a test");
  const LexemeKind next = peek().kind;
  const bool value_follows = (next >= LexemeKind::kName && next <= LexemeKind::kFloat) || at("[") || at("{");
  Nodes operands = {subject};
  if (take("(")) {
    parse_arguments(operands);
  } else if (value_follows && !at("else") && !at("or") && !at("and")) {
    operands.push_back(parse_postfix(parse_primary()));
  }
  Node* test = make(NodeKind::kFilter, std::move(operands));
  test->name = name;
  test->builtin = find_test(name);
  return test;
}

const Node* ExpressionParser::parse_postfix(const Node* object) {
  while (true) {
    if (take("[")) {
      object = parse_subscript(object);
    } else if (take("(")) {
      object = parse_call(object);
    } else if (!take(".")) {
      return object;
    } else if (peek().kind == LexemeKind::kInteger) {
      object = make(NodeKind::kItem, {object, parse_number()});
    } else {
      Node* attribute = make(NodeKind::kAttribute, {object});
      attribute->name = expect(LexemeKind::kName, "the name of an attribute");
      object = attribute;
    }
  }
}

const Node* ExpressionParser::parse_subscript(const Node* object) {
  const auto parse_bound = [&] { return at(":") || at("]") ? nullptr : parse_expression(); };
  const Node* first = at(":") ? nullptr : parse_expression();
  const Node* subscript =
      take(":") ? make(NodeKind::kSlice, {object, first, parse_bound(), take(":") ? parse_bound() : nullptr})
                : make(NodeKind::kItem, {object, first});
  expect("]");
  return subscript;
}

const Node* ExpressionParser::parse_call(const Node* callee) {
  Nodes operands = {callee};
  parse_arguments(operands);
  return make(NodeKind::kCall, std::move(operands));
}

void ExpressionParser::parse_arguments(Nodes& arguments) {
  for (bool first = true; next_item(")", first); first = false) {
    if (arguments.size() > kMaxArguments) {
      fail_syntax(peek().line, strformat("a call has more than the limit of {} arguments", kMaxArguments));
    }
    if (const bool named = take("**"); named || take("*")) {
      arguments.push_back(make(named ? NodeKind::kSpreadNamed : NodeKind::kSpread, {parse_expression()}));
    } else if (at("=", 1)) {
      const std::string& name = expect(LexemeKind::kName, "the name of an argument");
      expect("=");
      Node* argument = make(NodeKind::kNamed, {parse_expression()});
      argument->name = name;
      arguments.push_back(argument);
    } else {
      arguments.push_back(parse_expression());
    }
  }
}

const Node* ExpressionParser::parse_primary() {
  if (take("true") || take("True")) return make_constant(Value::of_bool(true));
  if (take("false") || take("False")) return make_constant(Value::of_bool(false));
  if (take("none") || take("None")) return make_constant({});
  if (peek().kind == LexemeKind::kInteger || peek().kind == LexemeKind::kFloat) return parse_number();
  if (peek().kind == LexemeKind::kString) {
    std::string text;
    while (peek().kind == LexemeKind::kString) text += lexemes_[next_++].text;
    return make_string(std::move(text));
  }
  if (take("(")) {
    const Node* inner = at(")") ? make(NodeKind::kTuple) : parse_tuple();
    expect(")");
    return inner;
  }
  Nodes items;
  if (take("[")) {
    while (next_item("]", items.empty())) items.push_back(parse_expression());
    return make(NodeKind::kList, std::move(items));
  }
  if (take("{")) {
    while (next_item("}", items.empty())) {
      items.push_back(parse_expression());
      expect(":");
      items.push_back(parse_expression());
    }
    return make(NodeKind::kDict, std::move(items));
  }
  return make_variable(expect(LexemeKind::kName, "an expression"));
}

const Node* ExpressionParser::parse_number() {
  const Lexeme& number = lexemes_[next_++];
  const char* begin = number.text.c_str();
  const char* end = begin + number.text.size();
  const auto check = [&](bool is_valid) {
    if (!is_valid) fail_syntax(number.line, "a number is malformed or too large");
  };
  if (number.kind == LexemeKind::kFloat) {
    const std::optional<double> real = parse_double(number.text);
    check(real.has_value());
    return make_constant(Value::of_float(*real));
  }
  const int prefix = begin[1] | ('a' - 'A');
  const int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
  int64_t integer = 0;
  const auto [last, error] = std::from_chars(begin + (base == 10 ? 0 : 2), end, integer, base);
  check(error == std::errc() && last == end);
  return make_constant(Value::of_int(integer));
}

}  // namespace stretto::jinja
