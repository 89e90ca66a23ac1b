#include "text/bpe/decoder.h"

#include <charconv>
#include <cstdint>
#include <optional>

#include "text/bpe/characters.h"

namespace stretto::bpe {
namespace {

// The byte that a token such as <0x0A> stands for.
std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || token[5] != '>') return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string out;
  for (size_t at = 0; !from.empty() && (at = text.find(from)) != std::string_view::npos;) {
    out.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  out += text;
  return out;
}

}  // namespace

std::string Decoder::bytes(std::string_view token, bool opens_text) const {
  std::string out = replace_all(token, space_marker, opens_text && opening == Opening::kDropSpaceMarkers ? "" : " ");
  if (byte_level) out = from_byte_level(out);
  if (const std::optional<char> byte = fallback_byte(out); byte && byte_fallback) out = *byte;
  if (opens_text && opening == Opening::kDropOneSpace && out.starts_with(' ')) out.erase(0, 1);
  return out;
}

}  // namespace stretto::bpe
