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

Image decode_image(std::span<const std::byte> file) {
  const std::string_view format = identify_format(file).name;
  if (format == "PNG") return decode_png(file);
  if (format == "JPEG") return decode_jpeg(file);
  if (file.empty()) reject("the image is empty");
  if (format.empty()) reject("the image is neither a PNG nor a JPEG");
  reject("{} images are not supported; convert this one to PNG or JPEG", format);
}

}  // namespace stretto
