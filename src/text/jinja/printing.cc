#include "text/jinja/printing.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/unicode.h"

namespace stretto::jinja {
namespace {

std::string spell_number(const Value& number) {
  if (number.is_integral()) return std::to_string(number.integer());
  if (number.huge_int() != 0) return std::to_string(number.huge_int());
  if (std::isnan(number.real())) return "nan";
  // fmt gives the same shortest digits as Python and turns to exponents at the same sizes.
  std::string digits = strformat("{}", number.real());
  if (digits.find_first_of(".ei") == std::string::npos) digits += ".0";
  return digits;
}

// Writes `text` between quotes. `escape` gives what to write for a character, or nothing to keep it.
template <class Escape>
void write_quoted(Arena& arena, Text& out, const Text& text, char quote, Escape escape) {
  arena.spend(text.size() / 2);
  out.append(arena, {&quote, 1});
  size_t copied = 0;
  for (size_t at = 0; at < text.size();) {
    const auto [code_point, size] = character_at(text.view(), at);
    std::string escaped;
    if (code_point == '\\' || code_point == static_cast<char32_t>(quote)) {
      escaped = {'\\', static_cast<char>(code_point)};
    } else if (code_point == '\n' || code_point == '\r' || code_point == '\t') {
      escaped = code_point == '\n' ? "\\n" : code_point == '\r' ? "\\r" : "\\t";
    } else if (code_point < ' ' || code_point > '~') {
      escaped = escape(static_cast<uint32_t>(code_point));
    }
    if (!escaped.empty()) {
      out.append(arena, text.slice(copied, at));
      out.append(arena, escaped, text.is_untrusted(at));
      copied = at + size;
    }
    at += size;
  }
  out.append(arena, text.from(copied));
  out.append(arena, {&quote, 1});
}

class ReprWriter {
 public:
  explicit ReprWriter(Arena& arena) : arena_(arena) {}

  const Text& text() const { return out_; }

  void write(const Value& value) {
    const Arena::Level level(arena_);
    switch (value.kind()) {
      case Kind::kUndefined: return put("Undefined");
      case Kind::kNone: return put("None");
      case Kind::kBoolean: return put(value.is_true() ? "True" : "False");
      case Kind::kInteger:
      case Kind::kFloat: return put(spell_number(value));
      case Kind::kString:
      case Kind::kMarkup: return write_string(value.text());
      case Kind::kList: return write_items(value.list(), "[", "]");
      case Kind::kTuple: return write_items(value.list(), "(", value.list().size() == 1 ? ",)" : ")");
      case Kind::kDict: return write_dict(value.dict());
      default: return put(strformat("<{}>", value.type_name()));
    }
  }

 private:
  void put(std::string_view bytes) { out_.append(arena_, bytes); }

  void write_string(const Text& text) {
    const auto has = [&](char quote) { return text.view().find(quote) != Text::kNotFound; };
    write_quoted(arena_, out_, text, has('\'') && !has('"') ? '"' : '\'', [](uint32_t code_point) {
      if (is_printable(code_point)) return std::string();
      if (code_point < 0x100) return strformat("\\x{:02x}", code_point);
      return code_point < 0x10000 ? strformat("\\u{:04x}", code_point) : strformat("\\U{:08x}", code_point);
    });
  }

  void write_items(const List& items, std::string_view open, std::string_view close) {
    put(open);
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) put(", ");
      write(items[i]);
    }
    put(close);
  }

  void write_dict(const Dict& dict) {
    put("{");
    for (const Dict::Entry& entry : dict.entries()) {
      if (&entry != dict.entries().data()) put(", ");
      write(entry.key);
      put(": ");
      write(entry.value);
    }
    put("}");
  }

  Arena& arena_;
  Text out_;
};

class JsonWriter {
 public:
  JsonWriter(Arena& arena, const JsonStyle& style) : arena_(arena), style_(style) {}

  const Text& text() const { return out_; }

  void write(const Value& value, int depth) {
    const Arena::Level level(arena_);
    switch (value.kind()) {
      case Kind::kNone: return put("null");
      case Kind::kBoolean: return put(value.is_true() ? "true" : "false");
      case Kind::kInteger:
      case Kind::kFloat:
        if (std::isfinite(value.real())) return put(spell_number(value));
        return put(std::isnan(value.real()) ? "NaN" : value.real() > 0 ? "Infinity" : "-Infinity");
      case Kind::kString:
      case Kind::kMarkup: return write_string(value.text());
      case Kind::kList:
      case Kind::kTuple: return write_array(value.list(), depth);
      case Kind::kDict: return write_object(value.dict(), depth);
      default: value.refuse("something that JSON can hold");
    }
  }

 private:
  void put(std::string_view bytes) { out_.append(arena_, bytes); }

  void break_line(int depth) {
    if (!style_.indent) return;
    put("\n");
    arena_.spend(depth);
    for (int i = 0; i < depth; ++i) out_.append(arena_, *style_.indent);
  }

  void start_member(size_t index, int depth) {
    if (index > 0) out_.append(arena_, style_.item_separator);
    break_line(depth);
  }

  void write_string(const Text& text) {
    write_quoted(arena_, out_, text, '"', [this](uint32_t code_point) -> std::string {
      if (code_point == '\b' || code_point == '\f') return code_point == '\b' ? "\\b" : "\\f";
      if (code_point >= ' ' && !style_.ensure_ascii) return {};
      if (code_point < 0x10000) return strformat("\\u{:04x}", code_point);
      return strformat("\\u{:04x}\\u{:04x}", 0xD800 + ((code_point - 0x10000) >> 10), 0xDC00 + (code_point & 0x3FF));
    });
  }

  void write_array(const List& items, int depth) {
    put("[");
    for (size_t i = 0; i < items.size(); ++i) {
      start_member(i, depth + 1);
      write(items[i], depth + 1);
    }
    if (!items.empty()) break_line(depth);
    put("]");
  }

  void write_object(Dict& dict, int depth) {
    const std::span<const Dict::Entry> entries = dict.entries();
    const std::vector<size_t> order =
        style_.sort_keys ? sorted_order(arena_, iterate(arena_, dict)) : std::vector<size_t>();
    put("{");
    for (size_t i = 0; i < entries.size(); ++i) {
      const Dict::Entry& entry = entries[style_.sort_keys ? order[i] : i];
      start_member(i, depth + 1);
      if (!entry.key.is_string() && !entry.key.is_number() && !entry.key.is_none()) entry.key.refuse("a JSON key");
      write_string(entry.key.is_string() ? entry.key.text() : to_json(arena_, entry.key, style_));
      out_.append(arena_, style_.key_separator);
      write(entry.value, depth + 1);
    }
    if (!entries.empty()) break_line(depth);
    put("}");
  }

  Arena& arena_;
  const JsonStyle& style_;
  Text out_;
};

}  // namespace

Text to_text(Arena& arena, const Value& value) {
  if (value.is_string()) return value.text();
  return value.is_undefined() ? Text() : to_repr(arena, value);
}

Text to_repr(Arena& arena, const Value& value) {
  ReprWriter writer(arena);
  writer.write(value);
  return writer.text();
}

Text to_json(Arena& arena, const Value& value, const JsonStyle& style) {
  JsonWriter writer(arena, style);
  writer.write(value, 0);
  return writer.text();
}

}  // namespace stretto::jinja
