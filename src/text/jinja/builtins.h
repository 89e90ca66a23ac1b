// Filters, tests, methods and global functions, and how they receive their arguments.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace stretto::jinja {

struct Arguments {
  struct Named {
    std::string_view name;
    Value value;
  };

  std::vector<Value> positional;
  std::vector<Named> named;

  const Value* find(std::string_view name) const;
};

// A builtin's parameter, bound to an argument or to nothing. The `_or` forms treat none as left out.
struct Parameter {
  std::string_view name;
  const Value* argument = nullptr;

  bool is_set() const { return argument != nullptr && !argument->is_none(); }
  bool is_true() const { return argument != nullptr && argument->is_true(); }
  const Value& value() const;  // Rejects a call without it.
  const Text& text() const { return value().text(); }
  std::optional<Text> optional_text() const { return is_set() ? std::optional(text()) : std::nullopt; }
  int64_t integer_or(int64_t fallback) const { return is_set() ? argument->integer() : fallback; }
  Value or_else(const Value& fallback) const { return argument != nullptr ? *argument : fallback; }
};

struct Call {
  Arena& arena;
  const Value& self;  // What is filtered or tested, or whose method this is.
  const Arguments& arguments;

  // Matches the arguments to parameters of these names, and rejects any that are left over.
  template <class... Names>
  auto bind(Names... names) const {
    std::array<Parameter, sizeof...(Names)> parameters{Parameter{names}...};
    bind_all(parameters);
    return parameters;
  }

  // `self`, for a builtin that takes no arguments.
  const Value& only_self() const {
    bind_all({});
    return self;
  }

  void bind_all(std::span<Parameter> parameters) const;
};

struct NamedBuiltin {
  std::string_view name;
  Builtin body;
};

// Each gives null for an unknown name.
Builtin find_builtin(std::span<const NamedBuiltin> table, std::string_view name);
Builtin find_filter(std::string_view name);
Builtin find_sequence_filter(std::string_view name);  // The part of find_filter that works on sequences.
Builtin find_test(std::string_view name);
Builtin find_method(const Value& object, std::string_view name);
Builtin find_global(std::string_view name);

}  // namespace stretto::jinja
