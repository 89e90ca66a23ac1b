#pragma once

#include <string>
#include <string_view>

namespace stretto::bpe {

// tokenizer.json's decoders, as far as they work token by token, which streaming needs.
struct Decoder {
  // What becomes of the space that encoding put before the first word.
  enum class Opening { kKeep, kDropOneSpace, kDropSpaceMarkers };

  std::string bytes(std::string_view token, bool opens_text) const;

  bool byte_level = false;
  bool byte_fallback = false;
  std::string space_marker;  // Empty if there is none.
  Opening opening = Opening::kKeep;
};

}  // namespace stretto::bpe
