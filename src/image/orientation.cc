#include <algorithm>

#include "image/codecs.h"

namespace stretto {
namespace {

constexpr uint32_t kOrientationTag = 0x0112;
constexpr uint32_t kUpright = 1;
constexpr uint32_t kLongType = 4;

// How to find, in the stored image, the pixel that is shown at (x, y): swap the two, then count from the far edges.
struct Turn {
  bool transpose;
  bool from_right;
  bool from_bottom;
};

// For orientations 2 to 8.
constexpr Turn kTurns[] = {{false, true, false}, {false, true, true}, {false, false, true}, {true, false, false},
                           {true, false, true},  {true, true, true},  {true, true, false}};

uint32_t read_orientation(std::span<const uint8_t> exif) {
  if (exif.empty()) return kUpright;
  const bool big_endian = exif[0] == 'M';
  const auto number = [&](uint64_t offset, size_t bytes) {
    uint32_t value = 0;
    if (offset + bytes > exif.size()) return value;
    for (size_t i = 0; i < bytes; ++i) value = value << 8 | exif[offset + (big_endian ? i : bytes - 1 - i)];
    return value;
  };
  // The first directory is a count, then entries of a tag (2 bytes), a type (2), a length (4) and a value (4).
  const uint64_t directory = number(4, 4);
  const uint64_t end = directory + 2 + 12 * number(directory, 2);
  for (uint64_t entry = directory + 2; entry < end; entry += 12) {
    if (number(entry, 2) == kOrientationTag) return number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
  }
  return kUpright;
}

}  // namespace

Image turn_upright(Image image, std::span<const uint8_t> exif) {
  const uint32_t orientation = read_orientation(exif);
  if (orientation < 2 || orientation > 8) return image;
  const Turn turn = kTurns[orientation - 2];

  Image upright{image.width, image.height, std::vector<uint8_t>(image.rgb.size())};
  if (turn.transpose) std::swap(upright.width, upright.height);
  uint8_t* out = upright.rgb.data();
  for (int y = 0; y < upright.height; ++y) {
    for (int x = 0; x < upright.width; ++x) {
      size_t column = turn.transpose ? y : x;
      size_t row = turn.transpose ? x : y;
      if (turn.from_right) column = image.width - 1 - column;
      if (turn.from_bottom) row = image.height - 1 - row;
      out = std::copy_n(&image.rgb[3 * (row * image.width + column)], 3, out);
    }
  }
  return upright;
}

}  // namespace stretto
