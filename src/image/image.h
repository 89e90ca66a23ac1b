// Pictures as the vision towers take them: decoded, upright, 8-bit RGB.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace stretto {

struct Image {
  int width = 0;
  int height = 0;
  std::vector<uint8_t> rgb;  // [height, width, 3]
};

struct ImageSize {
  int width = 0;
  int height = 0;
};

// Holds a 200-megapixel photograph.
inline constexpr int64_t kMaxImagePixels = int64_t{1} << 28;

// Reads a PNG, JPEG, WebP or GIF, turns it as its EXIF orientation says and lays any transparency over white. Rejects
// other formats, damaged files, and more than kMaxImagePixels.
Image decode_image(std::span<const std::byte> file);

// Equals Pillow 13's bicubic resize, bit for bit.
Image resize_bicubic(const Image& image, int width, int height);

// The size, larger or smaller, that keeps the aspect ratio and is a grid of at most `max_cells` square cells with
// sides of `cell_pixels`.
ImageSize fit_to_budget(int width, int height, int max_cells, int cell_pixels);

}  // namespace stretto
