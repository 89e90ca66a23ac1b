#include <gif_lib.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "base/error.h"
#include "image/codecs.h"

namespace stretto {
namespace {

int read_bytes(GifFileType* gif, GifByteType* out, int wanted) {
  auto& unread = *static_cast<std::span<const std::byte>*>(gif->UserData);
  const size_t size = std::min<size_t>(wanted, unread.size());
  std::memcpy(out, unread.data(), size);
  unread = unread.subspan(size);
  return static_cast<int>(size);
}

void check(bool succeeded) {
  if (!succeeded) reject("cannot read the GIF image: the file is truncated or damaged");
}

// Reads up to the pixels of the first frame, and returns the index of its transparent colour.
int seek_first_frame(GifFileType* gif) {
  GraphicsControlBlock control{.TransparentColor = NO_TRANSPARENT_COLOR};
  while (true) {
    GifRecordType record = UNDEFINED_RECORD_TYPE;
    check(DGifGetRecordType(gif, &record) == GIF_OK && record != TERMINATE_RECORD_TYPE);
    if (record == IMAGE_DESC_RECORD_TYPE) break;
    int code = 0;
    GifByteType* block = nullptr;  // Its first byte is its length.
    check(DGifGetExtension(gif, &code, &block) == GIF_OK);
    if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr) DGifExtensionToGCB(block[0], block + 1, &control);
    while (block != nullptr) check(DGifGetExtensionNext(gif, &block) == GIF_OK);
  }
  check(DGifGetImageDesc(gif) == GIF_OK);
  return control.TransparentColor;
}

// The rows of a frame, in the order in which they are stored.
std::vector<int> stored_rows(const GifImageDesc& frame) {
  using Passes = std::vector<std::pair<int, int>>;  // The first row and the stride of each.
  std::vector<int> rows;
  for (const auto& [first, stride] : frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
    for (int row = first; row < frame.Height; row += stride) rows.push_back(row);
  }
  return rows;
}

}  // namespace

Image decode_gif(std::span<const std::byte> file) {
  const auto close = [](GifFileType* open) { DGifCloseFile(open, nullptr); };
  int error = 0;
  const std::unique_ptr<GifFileType, decltype(close)> gif(DGifOpen(&file, read_bytes, &error), close);
  check(gif != nullptr);
  const int transparent = seek_first_frame(gif.get());
  const GifImageDesc& frame = gif->Image;
  const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif->SColorMap;
  check(palette != nullptr && frame.Width > 0 && frame.Height > 0);

  Image image{std::max(gif->SWidth, frame.Left + frame.Width), std::max(gif->SHeight, frame.Top + frame.Height)};
  check_pixel_count(image.width, image.height);
  image.rgb.assign(size_t{3} * image.width * image.height, 255);
  std::vector<GifPixelType> indexes(frame.Width);
  for (const int row : stored_rows(frame)) {
    check(DGifGetLine(gif.get(), indexes.data(), frame.Width) == GIF_OK);
    uint8_t* pixel = &image.rgb[3 * (static_cast<size_t>(frame.Top + row) * image.width + frame.Left)];
    for (const int index : indexes) {
      const GifColorType colour = index < palette->ColorCount ? palette->Colors[index] : GifColorType{};
      if (index != transparent) std::memcpy(pixel, &colour, 3);
      pixel += 3;
    }
  }
  return image;
}

}  // namespace stretto
