// The half of the parser that reads what is inside a tag.
#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace stretto::jinja {

class ExpressionParser {
 protected:
  using Nodes = std::vector<const Node*>;

  // Held by each level of the parser's recursion.
  class Level {
   public:
    explicit Level(ExpressionParser& parser);
    Level(const Level&) = delete;
    ~Level() { --parser_.depth_; }

   private:
    ExpressionParser& parser_;
  };

  ExpressionParser(std::string_view source, Program& program);

  const Lexeme& peek(size_t ahead = 0) const;
  bool at(std::string_view word, size_t ahead = 0) const;  // A name or punctuation.
  bool take(std::string_view word);
  bool take(LexemeKind kind);
  void expect(std::string_view word);
  const std::string& expect(LexemeKind kind, std::string_view description);
  [[noreturn]] void fail_expecting(std::string_view description) const;

  // Moves to the next item of a list that ends with `closing`, or past the end, and says which.
  bool next_item(std::string_view closing, bool is_first);

  Node* make(NodeKind kind, Nodes children = {});
  Node* make_string(std::string text);
  Node* make_variable(const std::string& name);
  int mentions(Symbol symbol) const { return mentions_[symbol]; }

  const Node* parse_tuple(bool with_conditional = true);  // One expression, or several with commas.
  const Node* parse_expression();
  const Node* parse_filter(const Node* subject);
  void parse_arguments(Nodes& arguments);  // After the opening parenthesis.

 private:
  const Node* parse_or();
  const Node* parse_and();
  const Node* parse_not();
  const Node* parse_comparisons();
  const Node* parse_binary(int min_precedence);
  const Node* parse_unary();
  const Node* parse_filters(const Node* subject);
  const Node* parse_test(const Node* subject);
  const Node* parse_postfix(const Node* object);
  const Node* parse_subscript(const Node* object);
  const Node* parse_call(const Node* callee);
  const Node* parse_primary();
  const Node* parse_number();
  const Node* make_constant(const Value& value);

  Program& program_;
  std::vector<Lexeme> lexemes_;
  size_t next_ = 0;
  int depth_ = 0;
  std::unordered_map<std::string, int> symbols_;
  std::vector<int> mentions_;  // How often each symbol has occurred so far.
};

}  // namespace stretto::jinja
