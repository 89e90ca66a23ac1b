// What a template computes with: Python's values, as small views into an Arena.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "text/jinja/text.h"

namespace stretto::jinja {

class Dict;
class Value;
struct Call;
struct Loop;
struct Macro;

using Builtin = Value (*)(const Call& call);

enum class Kind : uint8_t {
  kUndefined,
  kNone,
  kBoolean,
  kInteger,
  kFloat,
  kString,
  kMarkup,  // A string marked as safe HTML.
  kList,
  kTuple,
  kRange,
  kDictView,
  kGenerator,  // What filters such as `map` give: always true, and without length or subscripts.
  kDict,
  kNamespace,
  kFunction,
  kMacro,
  kLoop,
};

// A view of values, or of a range of integers that is never stored.
class List {
 public:
  struct Iterator {
    const List* list;
    size_t index;

    Value operator*() const;
    void operator++() { ++index; }
    bool operator==(const Iterator&) const = default;
  };

  static List range(int64_t start, int64_t step, size_t size);
  static List with_capacity(Arena& arena, size_t capacity);
  static List copy(Arena& arena, std::span<const Value> items);

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Value operator[](size_t index) const;
  Iterator begin() const { return {this, 0}; }
  Iterator end() const { return {this, size_}; }

  List slice(size_t begin, size_t end) const;

  // Amortized constant time. Copies of this view keep their contents.
  void append(Arena& arena, const Value& item);

 private:
  void move_to_buffer(Arena& arena, size_t capacity);

  const Value* items_ = nullptr;  // Null for a range.
  size_t size_ = 0;
  Room<Value>* room_ = nullptr;
  int64_t start_ = 0;
  int64_t step_ = 0;
};

struct Function {
  Builtin body;
  const Value* self;  // Of a bound method, else null.
};

class Value {
 public:
  Value() : Value(Kind::kNone) {}
  Value(const Text& text, Kind kind = Kind::kString) : kind_(kind), text_(text) {}
  Value(const List& list, Kind kind = Kind::kList) : kind_(kind), list_(list) {}
  Value(Dict& dict, Kind kind = Kind::kDict) : kind_(kind), dict_(&dict) {}
  Value(Function function) : kind_(Kind::kFunction), function_(function) {}
  Value(const Macro& macro) : kind_(Kind::kMacro), macro_(&macro) {}
  Value(Loop& loop) : kind_(Kind::kLoop), loop_(&loop) {}
  static Value undefined(std::string_view name) { return {Text(name), Kind::kUndefined}; }
  static Value of_bool(bool flag) { return Value(Kind::kBoolean, {flag, static_cast<double>(flag)}); }
  static Value of_int(int64_t integer) { return Value(Kind::kInteger, {integer, static_cast<double>(integer)}); }
  static Value of_float(double real) { return Value(Kind::kFloat, {0, real}); }

  // An integer from 2^63 up, as schemas give for bounds. It prints exactly and computes as a float.
  static Value of_huge_int(uint64_t integer) {
    return Value(Kind::kFloat, {static_cast<int64_t>(integer), static_cast<double>(integer)});
  }
  uint64_t huge_int() const { return kind_ == Kind::kFloat ? number_.integer : 0; }

  Kind kind() const { return kind_; }
  bool is_undefined() const { return kind_ == Kind::kUndefined; }
  bool is_none() const { return kind_ == Kind::kNone; }
  bool is_integral() const { return kind_ == Kind::kBoolean || kind_ == Kind::kInteger; }
  bool is_number() const { return is_integral() || kind_ == Kind::kFloat; }
  bool is_string() const { return kind_ == Kind::kString || kind_ == Kind::kMarkup; }
  bool is_sequence() const { return kind_ >= Kind::kList && kind_ <= Kind::kRange; }
  bool has_items() const { return kind_ >= Kind::kList && kind_ <= Kind::kGenerator; }
  bool is_dict() const { return kind_ == Kind::kDict; }
  bool is_true() const;
  std::string_view type_name() const;

  // Each rejects a value of another kind.
  int64_t integer() const { return checked(is_integral(), "an integer").number_.integer; }
  double real() const { return checked(is_number(), "a number").number_.real; }
  const Text& text() const { return checked(is_string(), "a string").text_; }
  const List& list() const { return checked(has_items(), "a list").list_; }
  Dict& dict() const { return *checked(is_dict() || kind_ == Kind::kNamespace, "a mapping").dict_; }
  Function function() const { return checked(kind_ == Kind::kFunction, "a function").function_; }
  const Macro& macro() const { return *checked(kind_ == Kind::kMacro, "a macro").macro_; }
  Loop& loop() const { return *checked(kind_ == Kind::kLoop, "a loop").loop_; }

  // Says what was expected instead of this value or, if it is undefined, its name.
  [[noreturn]] void refuse(std::string_view expected) const;

 private:
  struct Number {
    int64_t integer;
    double real;
  };

  explicit Value(Kind kind, Number number = {}) : kind_(kind), number_(number) {}

  const Value& checked(bool fits, std::string_view expected) const {
    if (!fits) refuse(expected);
    return *this;
  }

  Kind kind_;
  union {
    Number number_;
    Text text_;  // Also the name of what is undefined.
    List list_;
    Dict* dict_;
    Function function_;
    const Macro* macro_;
    Loop* loop_;
  };
};

// Keeps the order of insertion. Make one with `Dict::make`.
class Dict {
 public:
  struct Entry {
    Value key;
    Value value;
  };

  explicit Dict(Arena& arena) : arena_(arena), entries_(&arena), slots_(&arena) {}
  static Dict& make(Arena& arena, size_t capacity = 0);

  std::span<const Entry> entries() const { return entries_; }
  const Value* find(const Value& key) const;
  const Value* find(std::string_view key) const { return find(Text(key)); }
  void set(const Value& key, const Value& value);

 private:
  size_t position_of(const Value& key) const;  // The number of entries if there is no such key.
  size_t slot_of(const Value& key) const;

  Arena& arena_;
  std::pmr::vector<Entry> entries_;
  std::pmr::vector<uint32_t> slots_;  // An open-addressed table of position + 1. Small dictionaries have none.
};

inline Value List::operator[](size_t index) const {
  return items_ != nullptr ? items_[index] : Value::of_int(start_ + step_ * static_cast<int64_t>(index));
}

inline Value List::Iterator::operator*() const { return (*list)[index]; }

bool is_hashable(const Value& value);
bool is_iterable(const Value& value);
bool equal(Arena& arena, const Value& left, const Value& right);
size_t length(Arena& arena, const Value& value);

// What a `for` loop visits: items, keys or characters. Nothing for an undefined value. It takes constant time for a
// list, which suits a loop that may stop early; `items_of` also pays for one visit to each item.
List iterate(Arena& arena, const Value& value);
List items_of(Arena& arena, const Value& value);

// (key, value) tuples.
List pairs_of(Arena& arena, const Dict& dict);

}  // namespace stretto::jinja
