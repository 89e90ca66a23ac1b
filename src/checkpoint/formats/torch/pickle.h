// Reads a pickle as data. Where Python would import a name or call it, this only records that it was asked to.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <string_view>
#include <vector>

namespace stretto {

struct PickleValue {
  enum class Kind : uint8_t {
    kOther,     // None or a float.
    kInteger,   // `integer`; also a bool.
    kString,    // `text`.
    kSequence,  // `items`: a tuple or a list.
    kDict,      // `items`: keys and values in turn. Also an OrderedDict.
    kGlobal,    // `text` in `module`.
    kCall,      // `items`: the callee and the sequence of its arguments.
    kStored,    // `items`: the id of something outside the pickle.
  };

  Kind kind = Kind::kOther;
  int64_t integer = 0;
  std::string_view text;
  std::string_view module;
  std::vector<const PickleValue*> items;  // They may form cycles.
};

struct Pickle {
  std::deque<PickleValue> values;
  const PickleValue* root = nullptr;
};

// Strings point into `bytes`. `name` is for messages.
Pickle parse_pickle(std::span<const std::byte> bytes, std::string_view name);

}  // namespace stretto
