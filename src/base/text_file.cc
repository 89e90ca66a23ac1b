#include "base/text_file.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include "base/error.h"

namespace stretto {
namespace {

constexpr char32_t kReplacement = 0xFFFD;
constexpr uint64_t kMaxFileBytes = uint64_t{256} << 20;

std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](size_t at) -> char32_t {
    return static_cast<unsigned char>(bytes[at + (big_endian ? 0 : 1)]) << 8 |
           static_cast<unsigned char>(bytes[at + (big_endian ? 1 : 0)]);
  };
  std::string text;
  for (size_t at = 0; at + 1 < bytes.size(); at += 2) {
    char32_t code_point = unit(at);
    if ((code_point & 0xFC00) == 0xD800 && at + 3 < bytes.size() && (unit(at + 2) & 0xFC00) == 0xDC00) {
      at += 2;
      code_point = 0x10000 + ((code_point & 0x3FF) << 10 | (unit(at) & 0x3FF));
    } else if ((code_point & 0xF800) == 0xD800) {
      code_point = kReplacement;
    }
    append_utf8(text, code_point);
  }
  return text;
}

}  // namespace

void append_utf8(std::string& text, char32_t code_point) {
  constexpr std::array<unsigned, 4> kLead = {0x00, 0xC0, 0xE0, 0xF0};
  const int tail = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
  text += static_cast<char>(kLead[tail] | code_point >> 6 * tail);
  for (int i = tail - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code_point >> 6 * i & 0x3F));
}

std::string decode_text(std::string bytes) {
  const std::string_view view = bytes;
  if (view.starts_with("\xFF\xFE")) return from_utf16(view.substr(2), false);
  if (view.starts_with("\xFE\xFF")) return from_utf16(view.substr(2), true);
  if (view.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  return bytes;
}

std::string read_text_file(const std::filesystem::path& path) {
  // A device or a named pipe has no size, and reading one might never end.
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(path, error);
  if (error == std::errc::not_supported) fail("{} is not a regular file", path.string());
  if (error) fail("cannot read {}: {}", path.string(), error.message());
  if (size > kMaxFileBytes) fail("{} is larger than {} MiB", path.string(), kMaxFileBytes >> 20);

  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), &std::fclose);
  std::string bytes(size, '\0');
  if (file) bytes.resize(std::fread(bytes.data(), 1, size, file.get()));
  if (!file || std::ferror(file.get())) fail("cannot read {}: {}", path.string(), std::strerror(errno));
  refuse_lfs_pointer(bytes, path.string());
  return decode_text(std::move(bytes));
}

void refuse_lfs_pointer(std::string_view contents, std::string_view file) {
  if (contents.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder", file);
  }
}

}  // namespace stretto
