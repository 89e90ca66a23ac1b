#include <csetjmp>
#include <cstdio>
#include <string_view>
#include <utility>

// Each of these needs what comes before it.
#include <jpeglib.h>

#include <jerror.h>

#include "base/error.h"
#include "image/codecs.h"

namespace stretto {
namespace {

// Each scan of a progressive file costs a walk over the whole image, however short it is. Encoders write about 10.
constexpr int kMaxScans = 200;
constexpr int kExifMarker = JPEG_APP0 + 1;
constexpr std::string_view kExifPrefix("Exif\0\0", 6);

// Inks are stored inverted, as Photoshop writes them.
void cmyk_to_rgb(std::vector<uint8_t>& cmyk) {
  const size_t pixels = cmyk.size() / 4;
  for (size_t i = 0; i < pixels; ++i) {
    const int key = cmyk[4 * i + 3];
    for (size_t c = 0; c < 3; ++c) cmyk[3 * i + c] = multiply_levels(cmyk[4 * i + c], key);
  }
  cmyk.resize(3 * pixels);
}

class JpegReader {
 public:
  explicit JpegReader(std::span<const std::byte> file) : file_(file) {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = on_error;
    errors_.emit_message = on_message;
    progress_.progress_monitor = on_progress;
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&jpeg_); }

  Image read() {
    guarded([&] { read_header(); });
    Image image{static_cast<int>(jpeg_.image_width), static_cast<int>(jpeg_.image_height)};
    check_pixel_count(image.width, image.height);
    guarded([&] { read_pixels(image); });
    if (jpeg_.out_color_space == JCS_CMYK) cmyk_to_rgb(image.rgb);
    return turn_upright(std::move(image), exif());
  }

 private:
  // libjpeg's callbacks leave by longjmp, so `step` must hold nothing that has a destructor.
  template <class Step>
  void guarded(Step step) {
    if (setjmp(exit_) != 0) reject("cannot read the JPEG image: {}", std::string_view(message_));
    step();
  }

  void read_header() {
    jpeg_create_decompress(&jpeg_);
    jpeg_.progress = &progress_;
    jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(file_.data()), file_.size());
    jpeg_save_markers(&jpeg_, kExifMarker, 0xffff);
    jpeg_read_header(&jpeg_, TRUE);
  }

  // Leaves RGB or CMYK in `image`.
  void read_pixels(Image& image) {
    if (jpeg_.out_color_space != JCS_CMYK) jpeg_.out_color_space = JCS_RGB;
    jpeg_start_decompress(&jpeg_);
    const size_t row_bytes = size_t{jpeg_.output_width} * jpeg_.output_components;
    image.rgb.reserve(row_bytes * image.height);  // Touched only as rows arrive, since the header may lie.
    while (jpeg_.output_scanline < jpeg_.output_height) {
      image.rgb.resize((jpeg_.output_scanline + 1) * row_bytes);
      JSAMPROW row = &image.rgb[jpeg_.output_scanline * row_bytes];
      jpeg_read_scanlines(&jpeg_, &row, 1);
    }
  }

  std::span<const uint8_t> exif() const {
    for (const jpeg_marker_struct* marker = jpeg_.marker_list; marker != nullptr; marker = marker->next) {
      if (std::string_view(reinterpret_cast<const char*>(marker->data), marker->data_length).starts_with(kExifPrefix)) {
        return std::span(marker->data, marker->data_length).subspan(kExifPrefix.size());
      }
    }
    return {};
  }

  static JpegReader& reader_of(j_common_ptr jpeg) { return *static_cast<JpegReader*>(jpeg->client_data); }

  [[noreturn]] void stop(const char* message) {
    std::snprintf(message_, sizeof message_, "%s", message);
    std::longjmp(exit_, 1);
  }

  static void on_error(j_common_ptr jpeg) {
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    reader_of(jpeg).stop(message);
  }

  // libjpeg only warns when it makes up pixels. Its other warnings are about quirks that cameras' files have.
  static void on_message(j_common_ptr jpeg, int /*level*/) {
    const int code = jpeg->err->msg_code;
    if (code == JWRN_JPEG_EOF) reader_of(jpeg).stop("the file is truncated");
    if (code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC) on_error(jpeg);
  }

  static void on_progress(j_common_ptr jpeg) {
    JpegReader& reader = reader_of(jpeg);
    if (reader.jpeg_.input_scan_number > kMaxScans) reader.stop("it has too many progressive scans");
  }

  std::span<const std::byte> file_;
  jpeg_decompress_struct jpeg_ = {};
  jpeg_error_mgr errors_ = {};
  jpeg_progress_mgr progress_ = {};
  std::jmp_buf exit_ = {};
  char message_[JMSG_LENGTH_MAX] = {};
};

}  // namespace

Image decode_jpeg(std::span<const std::byte> file) { return JpegReader(file).read(); }

}  // namespace stretto
