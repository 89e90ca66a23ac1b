#include "text/jinja/value.h"

#include <algorithm>
#include <array>
#include <bit>
#include <memory>

#include "base/error.h"
#include "text/jinja/unicode.h"

namespace stretto::jinja {
namespace {

constexpr size_t kMaxUnindexedEntries = 8;

size_t hash(Arena& arena, const Value& key) {
  if (key.is_number()) return std::hash<double>()(key.real());
  if (!key.is_string()) return 0;
  arena.spend_bytes(key.text().size());
  return std::hash<std::string_view>()(key.text().view());
}

bool equal_lists(Arena& arena, const List& left, const List& right) {
  if (left.size() != right.size()) return false;
  for (size_t i = 0; i < left.size(); ++i) {
    if (!equal(arena, left[i], right[i])) return false;
  }
  return true;
}

bool equal_dicts(Arena& arena, const Dict& left, const Dict& right) {
  if (&left == &right) return true;
  if (left.entries().size() != right.entries().size()) return false;
  return std::ranges::all_of(left.entries(), [&](const Dict::Entry& entry) {
    const Value* other = right.find(entry.key);
    return other != nullptr && equal(arena, entry.value, *other);
  });
}

}  // namespace

List List::range(int64_t start, int64_t step, size_t size) {
  List list;
  list.start_ = start;
  list.step_ = step;
  list.size_ = size;
  return list;
}

List List::with_capacity(Arena& arena, size_t capacity) {
  List list;
  if (capacity > 0) list.move_to_buffer(arena, std::min(capacity, arena.limits().list_items));
  return list;
}

List List::copy(Arena& arena, std::span<const Value> items) {
  List list = with_capacity(arena, items.size());
  for (const Value& item : items) list.append(arena, item);
  return list;
}

List List::slice(size_t begin, size_t end) const {
  if (begin >= end) return {};
  List part = *this;
  part.size_ = end - begin;
  part.start_ += step_ * static_cast<int64_t>(begin);
  if (items_ != nullptr) part.items_ += begin;
  return part;
}

void List::append(Arena& arena, const Value& item) {
  if (size_ >= arena.limits().list_items) {
    reject("a list is longer than the limit of {} items", arena.limits().list_items);
  }
  arena.spend(1);
  if (room_ == nullptr || !room_->fits(items_ + size_, 1)) move_to_buffer(arena, 2 * size_ + 2);
  std::construct_at(room_->take(1), item);
  ++size_;
}

void List::move_to_buffer(Arena& arena, size_t capacity) {
  auto* items = static_cast<Value*>(arena.allocate(capacity * sizeof(Value), alignof(Value)));
  for (size_t i = 0; i < size_; ++i) std::construct_at(items + i, (*this)[i]);
  items_ = items;
  room_ = arena.make<Room<Value>>(items + size_, capacity - size_);
}

bool Value::is_true() const {
  if (is_number()) return number_.real != 0;
  if (is_string()) return !text_.empty();
  if (is_dict()) return !dict_->entries().empty();
  if (has_items()) return kind_ == Kind::kGenerator || !list_.empty();
  return !is_undefined() && !is_none();
}

std::string_view Value::type_name() const {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"undefined", "none", "bool", "int", "float", "str", "str", "list", "tuple", "range", "dict view", "generator",
       "dict", "namespace", "function", "macro", "loop"});
  return kNames.at(static_cast<size_t>(kind_));
}

void Value::refuse(std::string_view expected) const {
  if (is_undefined()) reject("'{}' is undefined", text_.view());
  reject("expected {}, found {}", expected, type_name());
}

Dict& Dict::make(Arena& arena, size_t capacity) {
  Dict& dict = *arena.make<Dict>(arena);
  dict.entries_.reserve(capacity);
  return dict;
}

const Value* Dict::find(const Value& key) const {
  const size_t position = position_of(key);
  return position < entries_.size() ? &entries_[position].value : nullptr;
}

void Dict::set(const Value& key, const Value& value) {
  if (const size_t position = position_of(key); position < entries_.size()) {
    entries_[position].value = value;
    return;
  }
  entries_.push_back({key, value});
  if (entries_.size() <= kMaxUnindexedEntries) return;
  size_t unindexed = entries_.size() - 1;
  if (2 * entries_.size() > slots_.size()) {
    slots_.assign(std::bit_ceil(2 * entries_.size()), 0);
    unindexed = 0;
  }
  for (size_t i = unindexed; i < entries_.size(); ++i) slots_[slot_of(entries_[i].key)] = i + 1;
}

size_t Dict::position_of(const Value& key) const {
  if (!is_hashable(key)) key.refuse("a dictionary key");
  if (!slots_.empty()) {
    const uint32_t slot = slots_[slot_of(key)];
    return slot == 0 ? entries_.size() : slot - 1;
  }
  size_t position = 0;
  while (position < entries_.size() && !equal(arena_, entries_[position].key, key)) ++position;
  return position;
}

size_t Dict::slot_of(const Value& key) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = hash(arena_, key) & mask;
  while (slots_[slot] != 0 && !equal(arena_, entries_[slots_[slot] - 1].key, key)) slot = (slot + 1) & mask;
  return slot;
}

bool is_hashable(const Value& value) { return value.kind() != Kind::kList && !value.is_dict(); }

bool is_iterable(const Value& value) {
  return value.has_items() || value.is_string() || value.is_dict() || value.is_undefined();
}

bool equal(Arena& arena, const Value& left, const Value& right) {
  const Arena::Level level(arena);
  if (left.is_string() && right.is_string()) {
    if (left.text().size() != right.text().size()) return false;
    arena.spend(left.text().size() / 256);
    return left.text().view() == right.text().view();
  }
  if (left.is_integral() && right.is_integral()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.real() == right.real();
  if (left.kind() != right.kind()) return false;
  if (left.has_items()) return equal_lists(arena, left.list(), right.list());
  switch (left.kind()) {
    case Kind::kDict: return equal_dicts(arena, left.dict(), right.dict());
    case Kind::kNamespace: return &left.dict() == &right.dict();
    case Kind::kFunction: return left.function().body == right.function().body;
    case Kind::kMacro: return &left.macro() == &right.macro();
    case Kind::kLoop: return &left.loop() == &right.loop();
    default: return true;
  }
}

size_t length(Arena& arena, const Value& value) {
  if (value.is_string()) return value.text().count_characters(arena);
  if (value.is_dict()) return value.dict().entries().size();
  if (value.is_undefined()) return 0;
  if (!value.has_items() || value.kind() == Kind::kGenerator) value.refuse("something with a length");
  return value.list().size();
}

List iterate(Arena& arena, const Value& value) {
  if (!is_iterable(value)) value.refuse("something iterable");
  if (value.has_items()) return value.list();
  List items = List::with_capacity(arena, length(arena, value));
  if (value.is_dict()) {
    for (const Dict::Entry& entry : value.dict().entries()) items.append(arena, entry.key);
  } else if (value.is_string()) {
    const Text& text = value.text();
    for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
      end += character_at(text.view(), begin).size;
      items.append(arena, text.slice(begin, end));
    }
  }
  return items;
}

List items_of(Arena& arena, const Value& value) {
  const List items = iterate(arena, value);
  arena.spend(items.size());
  return items;
}

List pairs_of(Arena& arena, const Dict& dict) {
  List pairs = List::with_capacity(arena, dict.entries().size());
  for (const Dict::Entry& entry : dict.entries()) {
    pairs.append(arena, {List::copy(arena, std::array{entry.key, entry.value}), Kind::kTuple});
  }
  return pairs;
}

}  // namespace stretto::jinja
