#include "image/data_url.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/ascii.h"
#include "base/error.h"
#include "image/file_format.h"

namespace stretto {
namespace {

constexpr std::string_view kScheme = "data:";
constexpr std::string_view kEncoding = ";base64";
constexpr std::string_view kAlphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

// Each character's six bits, or -1. The URL-safe alphabet is read too.
constexpr std::array<int, 256> kDigits = [] {
  std::array<int, 256> digits{};
  digits.fill(-1);
  for (int i = 0; i < 64; ++i) digits[kAlphabet[i]] = i;
  digits['-'] = 62;
  digits['_'] = 63;
  return digits;
}();

bool equals_ignoring_case(std::string_view text, std::string_view lower) {
  return std::equal(text.begin(), text.end(), lower.begin(), lower.end(),
                    [](char a, char b) { return (a >= 'A' && a <= 'Z' ? a - 'A' + 'a' : a) == b; });
}

// Padding is optional and blanks are skipped, since the base64 command wraps its lines.
std::vector<std::byte> decode_base64(std::string_view text) {
  text = text.substr(0, text.find_last_not_of("= \t\r\n") + 1);
  std::vector<std::byte> bytes;
  bytes.reserve(text.size() * 3 / 4);
  uint32_t pending = 0;
  int bits = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const int digit = kDigits[static_cast<unsigned char>(text[i])];
    if (digit < 0) {
      if (kBlanks.find(text[i]) != std::string_view::npos) continue;
      reject("the data URL is not valid base64 at character {} of its data", i + 1);
    }
    pending = pending << 6 | digit;
    bits += 6;
    if (bits >= 8) {
      bits -= 8;
      bytes.push_back(static_cast<std::byte>(pending >> bits));
    }
  }
  if (bits == 6) reject("the data URL's base64 is truncated");
  return bytes;
}

void append_base64(std::string& text, std::span<const std::byte> bytes) {
  text.reserve(text.size() + (bytes.size() + 2) / 3 * 4);
  for (size_t start = 0; start < bytes.size(); start += 3) {
    const size_t count = std::min<size_t>(3, bytes.size() - start);
    uint32_t group = 0;
    for (size_t i = 0; i < count; ++i) group |= std::to_integer<uint32_t>(bytes[start + i]) << (16 - 8 * i);
    for (size_t i = 0; i < 4; ++i) text += i <= count ? kAlphabet[group >> (18 - 6 * i) & 63] : '=';
  }
}

}  // namespace

std::vector<std::byte> decode_data_url(std::string_view url) {
  if (!equals_ignoring_case(url.substr(0, kScheme.size()), kScheme)) {
    reject("an image must be a data URL (data:image/png;base64,...); links and paths are not fetched");
  }
  const size_t comma = url.find(',');
  if (comma == std::string_view::npos) reject("the data URL has no comma before its data");
  if (comma < kEncoding.size() ||
      !equals_ignoring_case(url.substr(comma - kEncoding.size(), kEncoding.size()), kEncoding)) {
    reject("the data URL must be base64, with \";base64\" before its comma");
  }
  return decode_base64(url.substr(comma + 1));
}

std::string make_data_url(std::span<const std::byte> file) {
  std::string url = strformat("{}{}{},", kScheme, identify_format(file).media_type, kEncoding);
  append_base64(url, file);
  return url;
}

}  // namespace stretto
