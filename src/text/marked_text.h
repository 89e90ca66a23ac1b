#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace stretto {

struct ByteRange {
  size_t begin = 0;
  size_t end = 0;
};

// A rendered prompt that knows which of its bytes came from a user's or a tool's message.
struct MarkedText {
  std::string text;
  std::vector<ByteRange> untrusted;  // Ascending, disjoint and not adjacent.
};

}  // namespace stretto
