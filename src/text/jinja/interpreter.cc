#include "text/jinja/interpreter.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/text_file.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/jinja/unicode.h"

namespace stretto::jinja {

// The variables of a macro call, a loop's iteration or a block.
struct Scope {
  struct Variable {
    int symbol;
    Value value;
  };

  std::pmr::vector<Variable> variables;
  Scope* parent = nullptr;
  bool captured = false;  // A value refers to it, so it cannot be reused when its block ends.
};

struct Macro {
  const Node* node;
  Scope* scope;
};

struct Loop {
  const Node* node;
  Scope* scope;
  int depth;
  List items;    // Those that have passed the loop's filter so far.
  List pending;  // Those yet to be tested. The filter runs as late as it can, since the body may change its answer.
  size_t index = 0;
  std::optional<Value> last_changed;
};

namespace {

constexpr size_t kMaxMessageBytes = 500;
constexpr size_t kVariablesPerStep = 16;

// Error messages may quote a user's text.
std::string one_line(std::string_view message) {
  std::string line;
  for (size_t at = 0; at < message.size();) {
    if (line.size() >= kMaxMessageBytes) return line + "...";
    const Character character = character_at(message, at);
    append_utf8(line, is_printable(character.code_point) ? character.code_point : U' ');
    at += character.size;
  }
  return line;
}

class Interpreter {
 public:
  explicit Interpreter(Arena& arena) : arena_(arena) {}

  int line() const { return line_; }

  Text run(const Program& program, const Dict& variables) {
    for (const std::string& name : program.symbols) {
      const Value* given = variables.find(name);
      const Builtin function = find_global(name);
      globals_.push_back(given ? *given : function ? Value(Function{function, nullptr}) : Value::undefined(name));
    }
    const InScope top(*this, nullptr);
    execute(*program.root);
    return out_;
  }

 private:
  // Set by `break` and `continue`, and cleared by their loop.
  enum class Jump { kNone, kBreak, kContinue };

  // Makes a new child of `parent` the current scope for as long as it lives.
  class InScope {
   public:
    InScope(Interpreter& owner, Scope* parent) : owner_(owner), previous_(owner.scope_) {
      Scope* scope = owner.spare_scopes_;
      if (scope == nullptr) scope = owner.arena_.make<Scope>(std::pmr::vector<Scope::Variable>(&owner.arena_));
      owner.spare_scopes_ = std::exchange(scope->parent, parent);
      scope->variables.clear();
      owner.scope_ = scope;
    }
    InScope(const InScope&) = delete;

    ~InScope() {
      Scope* scope = std::exchange(owner_.scope_, previous_);
      if (!scope->captured) scope->parent = std::exchange(owner_.spare_scopes_, scope);
    }

   private:
    Interpreter& owner_;
    Scope* previous_;
  };

  // Variables.

  Scope* capture_scope() {
    for (Scope* scope = scope_; scope != nullptr && !scope->captured; scope = scope->parent) scope->captured = true;
    return scope_;
  }

  Value* find_in(Scope& scope, int symbol) {
    arena_.spend(scope.variables.size() / kVariablesPerStep);
    const auto found = std::ranges::find(scope.variables, symbol, &Scope::Variable::symbol);
    return found == scope.variables.end() ? nullptr : &found->value;
  }

  Value look_up(int symbol) {
    size_t hops = 0;
    for (Scope* scope = scope_; scope != nullptr; scope = scope->parent) {
      if (++hops % 4 == 0) arena_.spend(1);
      if (const Value* value = find_in(*scope, symbol)) return *value;
    }
    return globals_[symbol];
  }

  void define(int symbol, const Value& value) {
    if (Value* existing = find_in(*scope_, symbol)) {
      *existing = value;
    } else {
      scope_->variables.push_back({symbol, value});
    }
  }

  void assign(const Node& target, const Value& value) {
    const Arena::Level level(arena_);
    if (target.kind == NodeKind::kVariable) return define(target.symbol, value);
    if (target.kind == NodeKind::kAttribute) {
      const Value object = evaluate(target[0]);
      if (object.kind() != Kind::kNamespace) object.refuse("a namespace to assign to");
      return object.dict().set(Text(target.name), value);
    }
    const List items = iterate(arena_, value);
    if (items.size() != target.children.size()) {
      reject("cannot unpack {} values into {} names", items.size(), target.children.size());
    }
    for (size_t i = 0; i < items.size(); ++i) assign(target[i], items[i]);
  }

  // Statements.

  void execute(const Node& node) {
    const Arena::Level level(arena_);
    switch (node.kind) {
      case NodeKind::kBlock:
        for (size_t i = 0; i < node.children.size() && jump_ == Jump::kNone; ++i) execute(node[i]);
        return;
      case NodeKind::kOutput:
      case NodeKind::kSet: return execute_with_value(node);
      case NodeKind::kIf: return execute_if(node);
      case NodeKind::kFor: return execute_for(node, evaluate(node[1]), scope_, 0);
      case NodeKind::kScope: return execute_scope(node);
      default: jump_ = node.kind == NodeKind::kBreak ? Jump::kBreak : Jump::kContinue;
    }
  }

  void execute_with_value(const Node& node) {
    const Value value = evaluate(*node.children.back());
    if (jump_ != Jump::kNone) return;  // Out of a captured block, which abandons the statement.
    if (node.kind == NodeKind::kSet) return assign(node[0], value);
    out_.append(arena_, to_text(arena_, value));
  }

  void execute_if(const Node& node) {
    size_t i = 0;
    for (; i + 1 < node.children.size(); i += 2) {
      if (evaluate(node[i]).is_true()) return execute(node[i + 1]);
    }
    if (i < node.children.size()) execute(node[i]);
  }

  void execute_scope(const Node& node) {
    List values;
    for (size_t i = 2; i < node.children.size(); i += 2) values.append(arena_, evaluate(node[i]));
    const InScope inner(*this, scope_);
    for (size_t i = 0; i < values.size(); ++i) assign(node[1 + 2 * i], values[i]);
    execute(node[0]);
  }

  template <class Action>
  Text capture(Action action) {
    const Text outer = std::exchange(out_, Text());
    action();
    return std::exchange(out_, outer);
  }

  // Loops.

  void execute_for(const Node& node, const Value& iterable, Scope* scope, int depth) {
    const bool has_filter = node.children[2] != nullptr;
    if (has_filter || node.recursive) capture_scope();
    Loop& loop = *arena_.make<Loop>(&node, scope, depth);
    (has_filter ? loop.pending : loop.items) = iterate(arena_, iterable);
    bool completed = false;  // Jinja runs the else block unless some iteration reached the end of the body.
    for (size_t index = 0; has_item(loop, index); ++index) {
      const InScope iteration(*this, scope);
      loop.index = index;
      assign(node[0], loop.items[index]);
      define(kLoopSymbol, loop);
      execute(node[3]);
      completed |= jump_ == Jump::kNone;
      if (std::exchange(jump_, Jump::kNone) == Jump::kBreak) break;
    }
    if (completed || node.children[4] == nullptr) return;
    const InScope otherwise(*this, scope);
    execute(node[4]);
  }

  bool has_item(Loop& loop, size_t index) {
    while (index >= loop.items.size() && !loop.pending.empty()) {
      const Value item = loop.pending[0];
      loop.pending = loop.pending.slice(1, loop.pending.size());
      const InScope trial(*this, loop.scope);
      assign((*loop.node)[0], item);
      if (evaluate((*loop.node)[2]).is_true()) loop.items.append(arena_, item);
    }
    return index < loop.items.size();
  }

  Value loop_attribute(Loop& loop, std::string_view name) {
    const size_t index = loop.index;
    if (name == "index0" || name == "index") return Value::of_int(index + (name == "index"));
    if (name == "first") return Value::of_bool(index == 0);
    if (name == "last") return Value::of_bool(!has_item(loop, index + 1));
    if (name == "previtem" && index > 0) return loop.items[index - 1];
    if (name == "nextitem" && has_item(loop, index + 1)) return loop.items[index + 1];
    if (name == "depth0" || name == "depth") return Value::of_int(loop.depth + (name == "depth"));
    if (name == "cycle" || name == "changed")
      return Function{name == "cycle" ? cycle : changed, arena_.make<Value>(loop)};
    if (name != "length" && name != "revindex" && name != "revindex0") return Value::undefined(name);
    has_item(loop, SIZE_MAX);
    return Value::of_int(loop.items.size() - (name == "length" ? 0 : index + (name == "revindex0")));
  }

  static Value cycle(const Call& call) {
    const std::vector<Value>& choices = call.arguments.positional;
    if (choices.empty()) reject("loop.cycle needs something to cycle through");
    return choices[call.self.loop().index % choices.size()];
  }

  static Value changed(const Call& call) {
    const Value current = List::copy(call.arena, call.arguments.positional);
    const std::optional<Value> last = std::exchange(call.self.loop().last_changed, current);
    return Value::of_bool(!last || !equal(call.arena, *last, current));
  }

  Text call_loop(const Loop& loop, const Arguments& arguments) {
    if (!loop.node->recursive || arguments.positional.size() != 1) {
      reject("only a recursive loop can be called, with one argument");
    }
    return capture([&] { execute_for(*loop.node, arguments.positional[0], loop.scope, loop.depth + 1); });
  }

  // Calls.

  // From the children after the first.
  Arguments evaluate_arguments(const Node& node) {
    Arguments arguments;
    for (const Node* argument : std::span(node.children).subspan(1)) {
      if (argument->kind == NodeKind::kNamed) {
        arguments.named.push_back({argument->name, evaluate((*argument)[0])});
      } else if (argument->kind == NodeKind::kSpread) {
        for (const Value& item : spread(evaluate((*argument)[0]), arguments)) arguments.positional.push_back(item);
      } else if (argument->kind == NodeKind::kSpreadNamed) {
        for (const Value& pair : spread(pairs_of(arena_, evaluate((*argument)[0]).dict()), arguments)) {
          arguments.named.push_back({pair.list()[0].text().view(), pair.list()[1]});
        }
      } else {
        arguments.positional.push_back(evaluate(*argument));
      }
    }
    return arguments;
  }

  // Arguments are held outside the arena, so their number has a limit of its own.
  List spread(const Value& iterable, const Arguments& so_far) {
    const List items = items_of(arena_, iterable);
    if (items.size() + so_far.positional.size() + so_far.named.size() > kMaxArguments) {
      reject("a call has more than the limit of {} arguments", kMaxArguments);
    }
    return items;
  }

  Value evaluate_call(const Node& node) {
    const Node& callee = node[0];
    if (callee.kind != NodeKind::kAttribute) return call(evaluate(callee), node);
    // A method that is called at once needs no bound copy of its object.
    const Value object = evaluate(callee[0]);
    const Builtin method = find_method(object, callee.name);
    return call(method != nullptr ? Function{method, &object} : attribute(object, callee.name), node);
  }

  Value call(const Value& callee, const Node& node) {
    const Arguments arguments = evaluate_arguments(node);
    line_ = node.line;
    if (callee.kind() == Kind::kMacro) return call_macro(callee.macro(), arguments);
    if (callee.kind() == Kind::kLoop) return call_loop(callee.loop(), arguments);
    const Function function = callee.function();
    return function.body({arena_, function.self != nullptr ? *function.self : callee, arguments});
  }

  Text call_macro(const Macro& macro, const Arguments& arguments) {
    const Node& node = *macro.node;
    const auto parameters = std::span(node.children).subspan(1);
    const size_t by_position = std::min(parameters.size(), arguments.positional.size());
    arena_.spend(parameters.size() * (1 + arguments.named.size()));
    const InScope frame(*this, macro.scope);
    bind_surplus(node, parameters.subspan(by_position), std::span(arguments.positional).subspan(by_position),
                 arguments);
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Node& parameter = *parameters[i];
      const Value* given = i < by_position ? &arguments.positional[i] : arguments.find(parameter.name);
      const Node* fallback = parameter.children[0];
      define(parameter.symbol, given ? *given : fallback ? evaluate(*fallback) : Value::undefined(parameter.name));
    }
    return capture([&] { execute(node[0]); });
  }

  // Defines `caller`, `varargs` and `kwargs` from the arguments that no parameter takes.
  void bind_surplus(const Node& macro, std::span<const Node* const> open_parameters, std::span<const Value> surplus,
                    const Arguments& arguments) {
    if (macro.takes_varargs) {
      define(kVarargsSymbol, {List::copy(arena_, surplus), Kind::kTuple});
    } else if (!surplus.empty()) {
      reject("too many arguments for the macro '{}'", macro.name);
    }
    Dict* kwargs = macro.takes_kwargs ? &Dict::make(arena_) : nullptr;
    if (kwargs != nullptr) define(kKwargsSymbol, *kwargs);
    for (const Arguments::Named& named : arguments.named) {
      if (std::ranges::find(open_parameters, named.name, &Node::name) != open_parameters.end()) continue;
      if (named.name == "caller") {
        define(kCallerSymbol, named.value);
      } else if (kwargs != nullptr) {
        kwargs->set(Text(named.name), named.value);
      } else {
        reject("unexpected argument '{}' for the macro '{}'", named.name, macro.name);
      }
    }
  }

  // Expressions.

  Value evaluate(const Node& node) {
    const Arena::Level level(arena_);
    line_ = node.line;
    switch (node.kind) {
      case NodeKind::kConstant: return node.constant;
      case NodeKind::kVariable: return look_up(node.symbol);
      case NodeKind::kList: return evaluate_items(node);
      case NodeKind::kTuple: return {evaluate_items(node), Kind::kTuple};
      case NodeKind::kDict: return evaluate_dict(node);
      case NodeKind::kCall: return evaluate_call(node);
      case NodeKind::kCapture: return evaluate_capture(node);
      case NodeKind::kClosure: return *arena_.make<Macro>(&node, capture_scope());
      default: return evaluate_operation(node, evaluate(node[0]));
    }
  }

  // The nodes that start by evaluating their first child.
  Value evaluate_operation(const Node& node, const Value& first) {
    switch (node.kind) {
      case NodeKind::kAttribute: return attribute(first, node.name);
      case NodeKind::kItem: return item(first, evaluate(node[1]));
      case NodeKind::kSlice: return evaluate_slice(node, first);
      case NodeKind::kFilter:
        // As in Jinja, an unknown name is harmless in a branch that is not taken.
        if (node.builtin == nullptr) reject("there is no filter or test named '{}'", node.name);
        return node.builtin({arena_, first, evaluate_arguments(node)});
      case NodeKind::kNot: return Value::of_bool(!first.is_true());
      case NodeKind::kNegative: return negate(first);
      case NodeKind::kPositive: return negate(negate(first));
      case NodeKind::kAnd: return first.is_true() ? evaluate(node[1]) : first;
      case NodeKind::kOr: return first.is_true() ? first : evaluate(node[1]);
      case NodeKind::kBinary: return apply(arena_, node.operation, first, evaluate(node[1]));
      case NodeKind::kComparisons: return Value::of_bool(evaluate_comparisons(node, first));
      default:
        STRETTO_CHECK(node.kind == NodeKind::kConditional);
        if (const Node* chosen = node.children[first.is_true() ? 1 : 2]) return evaluate(*chosen);
        return Value::undefined("else");
    }
  }

  Value attribute(const Value& object, std::string_view name) {
    return object.kind() == Kind::kLoop ? loop_attribute(object.loop(), name) : get_attribute(arena_, object, name);
  }

  Value item(const Value& object, const Value& key) {
    if (object.kind() == Kind::kLoop && key.is_string()) return loop_attribute(object.loop(), key.text().view());
    return get_item(arena_, object, key);
  }

  List evaluate_items(const Node& node) {
    List items = List::with_capacity(arena_, node.children.size());
    for (const Node* child : node.children) items.append(arena_, evaluate(*child));
    return items;
  }

  Value evaluate_dict(const Node& node) {
    Dict& dict = Dict::make(arena_, node.children.size() / 2);
    for (size_t i = 0; i < node.children.size(); i += 2) {
      const Value key = evaluate(node[i]);
      dict.set(key, evaluate(node[i + 1]));
    }
    return dict;
  }

  Value evaluate_capture(const Node& node) {
    const InScope inner(*this, scope_);
    return capture([&] { execute(node[0]); });
  }

  Value evaluate_slice(const Node& node, const Value& object) {
    std::array<Value, 3> bounds;
    for (size_t i = 0; i < bounds.size(); ++i) {
      if (const Node* bound = node.children[i + 1]) bounds[i] = evaluate(*bound);
    }
    return get_slice(arena_, object, bounds[0], bounds[1], bounds[2]);
  }

  bool evaluate_comparisons(const Node& node, Value left) {
    for (const Node* comparand : std::span(node.children).subspan(1)) {
      const Value right = evaluate((*comparand)[0]);
      if (!apply(arena_, comparand->operation, left, right).is_true()) return false;
      left = right;
    }
    return true;
  }

  Arena& arena_;
  std::vector<Value> globals_;  // By symbol.
  Scope* scope_ = nullptr;
  Scope* spare_scopes_ = nullptr;  // Linked through `parent`.
  Text out_;
  Jump jump_ = Jump::kNone;
  int line_ = 1;
};

}  // namespace

MarkedText render(const Program& program, Arena& arena, const Dict& variables) {
  Interpreter interpreter(arena);
  try {
    return interpreter.run(program, variables).to_marked_text();
  } catch (const Error& error) {
    throw_error(error.kind(), strformat("chat template, line {}: {}", interpreter.line(), one_line(error.what())));
  }
}

}  // namespace stretto::jinja
