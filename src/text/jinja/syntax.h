// A parsed template.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace stretto::jinja {

// Each comment lists the node's children. A `?` marks one that may be null.
enum class NodeKind : uint8_t {
  kConstant,     // None; `constant`.
  kVariable,     // None; `symbol` and `name`.
  kList,         // items...
  kTuple,        // items...
  kDict,         // key, value, ...
  kAttribute,    // object; `name`.
  kItem,         // object, key
  kSlice,        // object, start?, stop?, step?
  kCall,         // callee, arguments...
  kFilter,       // subject, arguments...; `name`, and `builtin` unless it is unknown. Tests too.
  kNamed,        // value; `name`. An argument `name=value`.
  kSpread,       // value. An argument `*value`.
  kSpreadNamed,  // value. An argument `**value`.
  kNot,          // operand
  kNegative,     // operand
  kPositive,     // operand
  kAnd,          // left, right
  kOr,           // left, right
  kBinary,       // left, right; `operation`.
  kComparisons,  // first, kComparand... A chain such as `a < b < c`.
  kComparand,    // value; `operation`.
  kConditional,  // condition, if true, if false?
  kCapture,      // body. Its output as a string.
  kClosure,      // body, kParameter...; `name`. A macro as a value.
  kParameter,    // default?; `symbol` and `name`.
  kBlock,        // statements...
  kScope,        // body, target, value, ... A body with variables of its own.
  kOutput,       // value
  kIf,           // condition, body, ..., and a last body if there is an else
  kFor,          // target, iterable, filter?, body, else?; `recursive`.
  kSet,          // target, value
  kBreak,
  kContinue,
};

inline constexpr size_t kMaxArguments = 1000;

// Variables are numbered. These names have the same numbers in every template.
enum Symbol : int { kLoopSymbol, kCallerSymbol, kVarargsSymbol, kKwargsSymbol };

struct Node {
  NodeKind kind;
  int line;
  int height = 1;
  int symbol = 0;
  Operator operation{};
  bool recursive = false;
  bool takes_varargs = false;  // A macro accepts surplus arguments only if it mentions `varargs` or `kwargs`.
  bool takes_kwargs = false;
  std::string name;
  Value constant;  // A string is a view of `name`.
  Builtin builtin = nullptr;
  std::vector<const Node*> children;

  const Node& operator[](size_t index) const { return *children[index]; }
};

// Nothing changes it after parsing, so threads may share it. It moves, but a copy would point into the original.
struct Program {
  Program() = default;
  Program(Program&&) = default;

  std::deque<Node> nodes;
  std::vector<std::string> symbols = {"loop", "caller", "varargs", "kwargs"};
  const Node* root = nullptr;
};

}  // namespace stretto::jinja
