#include "base/error.h"
#include "image/codecs.h"
#include "image/file_format.h"
#include "image/image.h"

namespace stretto {

void check_pixel_count(int64_t width, int64_t height) {
  if (width * height > kMaxImagePixels) {
    reject("the image has {} x {} pixels, over the limit of {} in all", width, height, kMaxImagePixels);
  }
}

void lay_over_white(std::vector<uint8_t>& rgba) {
  const size_t pixels = rgba.size() / 4;
  for (size_t i = 0; i < pixels; ++i) {
    const int alpha = rgba[4 * i + 3];
    for (size_t c = 0; c < 3; ++c) rgba[3 * i + c] = 255 - multiply_levels(255 - rgba[4 * i + c], alpha);
  }
  rgba.resize(3 * pixels);
}

Image decode_image(std::span<const std::byte> file) {
  const std::string_view format = identify_format(file).name;
  if (format == "PNG") return decode_png(file);
  if (format == "JPEG") return decode_jpeg(file);
  if (format == "WebP") return decode_webp(file);
  if (format == "GIF") return decode_gif(file);
  if (file.empty()) reject("the image is empty");
  if (format.empty()) reject("the image is neither a PNG nor a JPEG, a WebP or a GIF");
  reject("{} images are not supported; convert this one to PNG or JPEG", format);
}

}  // namespace stretto
