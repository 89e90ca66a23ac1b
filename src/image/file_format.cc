#include "image/file_format.h"

namespace stretto {
namespace {

using namespace std::string_view_literals;

struct Signature {
  size_t offset;
  std::string_view bytes;
  FileFormat format;
};

constexpr Signature kSignatures[] = {
    {0, "\x89PNG\r\n\x1a\n", {"PNG", "image/png"}},
    {0, "\xff\xd8\xff", {"JPEG", "image/jpeg"}},
    {8, "WEBP", {"WebP", "image/webp"}},
    {0, "GIF8", {"GIF", "image/gif"}},
    {4, "ftypavi", {"AVIF", "image/avif"}},
    {4, "ftyphe", {"HEIC", "image/heic"}},
    {4, "ftypmif1", {"HEIF", "image/heif"}},
    {0, "II*\0"sv, {"TIFF", "image/tiff"}},
    {0, "MM\0*"sv, {"TIFF", "image/tiff"}},
    {0, "BM", {"BMP", "image/bmp"}},
    {0, "\xff\x0a", {"JPEG XL", "image/jxl"}},
    {4, "JXL ", {"JPEG XL", "image/jxl"}},
    {4, "jP  ", {"JPEG 2000", "image/jp2"}},
    {0, "<svg", {"SVG", "image/svg+xml"}},
    {0, "%PDF", {"PDF", "application/pdf"}},
};

}  // namespace

FileFormat identify_format(std::span<const std::byte> file) {
  const std::string_view bytes(reinterpret_cast<const char*>(file.data()), file.size());
  for (const Signature& signature : kSignatures) {
    if (bytes.size() >= signature.offset && bytes.substr(signature.offset).starts_with(signature.bytes)) {
      return signature.format;
    }
  }
  return {"", "application/octet-stream"};
}

}  // namespace stretto
