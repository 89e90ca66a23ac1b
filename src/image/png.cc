#include <png.h>

#include <cstdio>
#include <cstring>
#include <new>
#include <utility>

#include "base/error.h"
#include "image/codecs.h"

namespace stretto {
namespace {

class PngReader {
 public:
  explicit PngReader(std::span<const std::byte> file) : unread_(file) {
    png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error, [](png_structp, png_const_charp) {});
    info_ = png_create_info_struct(png_);
  }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Image read() {
    if (info_ == nullptr) throw std::bad_alloc();
    guarded([&] { read_header(); });
    Image image{static_cast<int>(png_get_image_width(png_, info_)),
                static_cast<int>(png_get_image_height(png_, info_))};
    check_pixel_count(image.width, image.height);
    guarded([&] { read_pixels(image); });
    if (png_get_channels(png_, info_) == 4) lay_over_white(image.rgb);

    png_uint_32 exif_size = 0;
    png_bytep exif = nullptr;
    png_get_eXIf_1(png_, info_, &exif_size, &exif);
    return turn_upright(std::move(image), {exif, exif_size});
  }

 private:
  // libpng reports an error by longjmp, so `step` must hold nothing that has a destructor.
  template <class Step>
  void guarded(Step step) {
    if (setjmp(png_jmpbuf(png_)) != 0) reject("cannot read the PNG image: {}", std::string_view(message_));
    step();
  }

  void read_header() {
    png_set_read_fn(png_, this, on_read);
    // Text and colour profiles are skipped without being inflated.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT, reinterpret_cast<png_const_bytep>("eXIf"), 1);
    png_read_info(png_, info_);
  }

  // Leaves 8-bit RGB or RGBA in `image`.
  void read_pixels(Image& image) {
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    const size_t row_bytes = png_get_rowbytes(png_, info_);
    image.rgb.reserve(row_bytes * image.height);  // Touched only as rows arrive, since the header may lie.
    for (int pass = 0; pass < passes; ++pass) {
      for (int y = 0; y < image.height; ++y) {
        if (pass == 0) image.rgb.resize((y + 1) * row_bytes);
        png_read_row(png_, &image.rgb[y * row_bytes], nullptr);
      }
    }
    png_read_end(png_, info_);
  }

  static void on_read(png_structp png, png_bytep out, size_t size) {
    auto& unread = static_cast<PngReader*>(png_get_io_ptr(png))->unread_;
    if (size > unread.size()) png_error(png, "the file is truncated");
    std::memcpy(out, unread.data(), size);
    unread = unread.subspan(size);
  }

  static void on_error(png_structp png, png_const_charp message) {
    auto& reader = *static_cast<PngReader*>(png_get_error_ptr(png));
    std::snprintf(reader.message_, sizeof reader.message_, "%s", message);
    png_longjmp(png, 1);
  }

  std::span<const std::byte> unread_;
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  char message_[200] = {};
};

}  // namespace

Image decode_png(std::span<const std::byte> file) { return PngReader(file).read(); }

}  // namespace stretto
