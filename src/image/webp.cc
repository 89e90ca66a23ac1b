#include <webp/demux.h>

#include <memory>
#include <span>
#include <utility>

#include "base/error.h"
#include "image/codecs.h"

namespace stretto {

// The animation decoder reads still images too, and lays a first frame on its canvas.
Image decode_webp(std::span<const std::byte> file) {
  const WebPData data{reinterpret_cast<const uint8_t*>(file.data()), file.size()};
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> chunks(WebPDemux(&data), WebPDemuxDelete);
  if (!chunks) reject("cannot read the WebP image: the file is truncated or damaged");
  Image image{static_cast<int>(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH)),
              static_cast<int>(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT))};
  check_pixel_count(image.width, image.height);

  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> decoder(WebPAnimDecoderNew(&data, nullptr),
                                                                                   WebPAnimDecoderDelete);
  uint8_t* rgba = nullptr;
  int timestamp = 0;
  if (!decoder || WebPAnimDecoderGetNext(decoder.get(), &rgba, &timestamp) == 0) {
    reject("cannot read the WebP image: its pixels are damaged");
  }
  image.rgb.assign(rgba, rgba + size_t{4} * image.width * image.height);
  lay_over_white(image.rgb);

  WebPChunkIterator chunk;
  if (WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &chunk) == 0) return image;
  std::span<const uint8_t> exif(chunk.chunk.bytes, chunk.chunk.size);
  WebPDemuxReleaseChunkIterator(&chunk);
  constexpr size_t kJpegPrefix = 6;  // Some writers keep JPEG's "Exif\0\0" before the TIFF header.
  if (exif.size() > kJpegPrefix && exif[0] == 'E') exif = exif.subspan(kJpegPrefix);
  return turn_upright(std::move(image), exif);
}

}  // namespace stretto
