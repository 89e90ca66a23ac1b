// Tells image formats apart by their first bytes, including those that are only named in order to be refused.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

namespace stretto {

struct FileFormat {
  std::string_view name;  // "PNG", "JPEG", "WebP", ...; empty if unknown
  std::string_view media_type;
};

FileFormat identify_format(std::span<const std::byte> file);

}  // namespace stretto
