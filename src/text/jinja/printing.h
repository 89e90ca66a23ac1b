// Values as Python writes them.
#pragma once

#include <optional>

#include "text/jinja/value.h"

namespace stretto::jinja {

// The options of json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  Text item_separator;
  Text key_separator;
};

Text to_text(Arena& arena, const Value& value);  // str(), but empty for an undefined value.
Text to_repr(Arena& arena, const Value& value);
Text to_json(Arena& arena, const Value& value, const JsonStyle& style);

}  // namespace stretto::jinja
