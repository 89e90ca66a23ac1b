#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "image/image.h"

namespace stretto {
namespace {

// Weights are fixed-point, and each of the two passes rounds to 8 bits: both are needed to get Pillow's result.
constexpr int kFractionBits = 22;
constexpr int32_t kHalf = 1 << (kFractionBits - 1);

uint8_t to_level(int32_t sum) { return static_cast<uint8_t>(std::clamp(sum >> kFractionBits, 0, 255)); }

// Keys' cubic with a = -0.5.
double cubic(double x) {
  x = std::abs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  if (x < 2) return (((x - 5) * x + 8) * x - 4) * -0.5;
  return 0;
}

// The run of input pixels that makes one output pixel.
struct Window {
  size_t first = 0;
  std::vector<int32_t> weights;
};

std::vector<Window> make_windows(int in_size, int out_size) {
  const double scale = static_cast<double>(in_size) / out_size;
  const double stretch = std::max(scale, 1.0);  // a wider kernel when shrinking, against aliasing
  std::vector<Window> windows(out_size);
  for (int i = 0; i < out_size; ++i) {
    const double center = (i + 0.5) * scale;
    const int first = std::max(static_cast<int>(std::floor(center - 2 * stretch + 0.5)), 0);
    const int end = std::min(static_cast<int>(std::floor(center + 2 * stretch + 0.5)), in_size);
    const auto weight = [&](int x) { return cubic((x - center + 0.5) * (1 / stretch)); };
    double total = 0;
    for (int x = first; x < end; ++x) total += weight(x);
    windows[i].first = first;
    for (int x = first; x < end; ++x) {
      windows[i].weights.push_back(static_cast<int32_t>(std::lround(weight(x) / total * (1 << kFractionBits))));
    }
  }
  return windows;
}

Image resize_width(const Image& image, int width) {
  const std::vector<Window> windows = make_windows(image.width, width);
  Image resized{width, image.height, std::vector<uint8_t>(size_t{3} * width * image.height)};
  uint8_t* out = resized.rgb.data();
  for (int y = 0; y < image.height; ++y) {
    const uint8_t* row = &image.rgb[size_t{3} * y * image.width];
    for (const Window& window : windows) {
      const uint8_t* in = row + 3 * window.first;
      int32_t red = kHalf, green = kHalf, blue = kHalf;
      for (const int32_t weight : window.weights) {
        red += weight * *in++;
        green += weight * *in++;
        blue += weight * *in++;
      }
      for (const int32_t sum : {red, green, blue}) *out++ = to_level(sum);
    }
  }
  return resized;
}

Image resize_height(const Image& image, int height) {
  const size_t row_bytes = size_t{3} * image.width;
  Image resized{image.width, height, std::vector<uint8_t>(row_bytes * height)};
  uint8_t* out = resized.rgb.data();
  std::vector<int32_t> sums;
  for (const Window& window : make_windows(image.height, height)) {
    sums.assign(row_bytes, kHalf);
    const uint8_t* in = &image.rgb[window.first * row_bytes];
    for (const int32_t weight : window.weights) {
      for (int32_t& sum : sums) sum += weight * *in++;
    }
    out = std::transform(sums.begin(), sums.end(), out, to_level);
  }
  return resized;
}

}  // namespace

Image resize_bicubic(const Image& image, int width, int height) {
  STRETTO_CHECK(image.width > 0 && image.height > 0 && width > 0 && height > 0);
  STRETTO_CHECK(image.rgb.size() == size_t{3} * image.width * image.height);
  // The order shows in the rounding. This is the rule of Pillow 13; older ones nearly always took the width first.
  if (image.height - height > std::max(0, 2 * (image.width - width))) {
    return resize_width(resize_height(image, height), width);
  }
  return resize_height(resize_width(image, width), height);
}

ImageSize fit_to_budget(int width, int height, int max_cells, int cell_pixels) {
  STRETTO_CHECK(width > 0 && height > 0 && max_cells > 0 && cell_pixels > 0);
  // In the order of transformers' arithmetic, which decides a side that lands on a whole number of cells.
  const double budget = static_cast<double>(max_cells) * cell_pixels * cell_pixels;
  const double factor = std::sqrt(budget / (static_cast<double>(width) * height));
  int columns = static_cast<int>(factor * width / cell_pixels);
  int rows = static_cast<int>(factor * height / cell_pixels);
  if (rows == 0 || columns == 0) {
    columns = std::clamp(width / height, 1, max_cells);
    rows = std::clamp(height / width, 1, max_cells);
  }
  return {columns * cell_pixels, rows * cell_pixels};
}

}  // namespace stretto
