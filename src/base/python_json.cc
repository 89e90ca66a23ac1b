#include "base/python_json.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"

namespace stretto {
namespace {

// Infinity becomes the largest number, and NaN a string, so that it is an error only for a key that is read.
std::string without_python_numbers(std::string_view text) {
  std::string json;
  bool in_string = false;
  while (!text.empty()) {
    size_t length = in_string && text[0] == '\\' ? 2 : 1;
    if (text[0] == '"') in_string = !in_string;
    if (!in_string && text.starts_with("NaN")) {
      json += "\"NaN\"";
      length = 3;
    } else if (!in_string && text.starts_with("Infinity")) {
      json += "1.7976931348623157e308";
      length = 8;
    } else {
      json += text.substr(0, length);
    }
    text.remove_prefix(std::min(length, text.size()));
  }
  return json;
}

}  // namespace

Json parse_python_object(std::string_view text, std::string_view what) {
  Json object = parse_json(without_python_numbers(text), what);
  if (!object.is_object()) fail("{} must hold a JSON object", what);
  return object;
}

}  // namespace stretto
