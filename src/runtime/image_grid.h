#pragma once

namespace stretto {

// An image in a sequence: its cells take the positions [begin, end), in reading order.
struct ImageGrid {
  int begin = 0;
  int end = 0;
  int columns = 0;
};

}  // namespace stretto
