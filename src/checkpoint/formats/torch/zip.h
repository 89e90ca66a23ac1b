#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string_view>

namespace stretto {

using ZipEntries = std::map<std::string_view, std::span<const std::byte>>;

// Reads a zip or zip64 archive of uncompressed entries, which point into `file`. `name` is for messages.
ZipEntries parse_zip(std::span<const std::byte> file, std::string_view name);

}  // namespace stretto
