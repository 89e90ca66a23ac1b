#include "text/jinja/builtins.h"

#include <algorithm>

#include "base/error.h"

namespace stretto::jinja {

const Value* Arguments::find(std::string_view name) const {
  const auto found = std::ranges::find(named, name, &Named::name);
  return found == named.end() ? nullptr : &found->value;
}

const Value& Parameter::value() const {
  if (argument == nullptr) reject("the argument '{}' is missing", name);
  return *argument;
}

void Call::bind_all(std::span<Parameter> parameters) const {
  if (arguments.positional.size() > parameters.size()) {
    reject("expected at most {} arguments, found {}", parameters.size(), arguments.positional.size());
  }
  for (size_t i = 0; i < arguments.positional.size(); ++i) parameters[i].argument = &arguments.positional[i];
  for (const Arguments::Named& named : arguments.named) {
    const auto found = std::ranges::find(parameters, named.name, &Parameter::name);
    if (found == parameters.end() || found->argument != nullptr) reject("unexpected argument '{}'", named.name);
    found->argument = &named.value;
  }
}

Builtin find_builtin(std::span<const NamedBuiltin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &NamedBuiltin::name);
  return found == table.end() ? nullptr : found->body;
}

}  // namespace stretto::jinja
