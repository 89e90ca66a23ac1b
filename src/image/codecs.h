// What decode_image is made of.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "image/image.h"

namespace stretto {

Image decode_png(std::span<const std::byte> file);
Image decode_jpeg(std::span<const std::byte> file);
Image decode_webp(std::span<const std::byte> file);
Image decode_gif(std::span<const std::byte> file);

// Turns RGBA into RGB, in place.
void lay_over_white(std::vector<uint8_t>& rgba);

// Rejects more than kMaxImagePixels. Called on a file's header, before anything of that size is allocated.
void check_pixel_count(int64_t width, int64_t height);

// Mirrors and rotates by the orientation tag of an EXIF block, which starts at its TIFF header. Like viewers, it leaves
// the image as it is when the block is empty or damaged.
Image turn_upright(Image image, std::span<const uint8_t> exif);

// a * b / 255, to the nearest integer.
constexpr uint8_t multiply_levels(int a, int b) { return static_cast<uint8_t>((a * b + 127) / 255); }

}  // namespace stretto
