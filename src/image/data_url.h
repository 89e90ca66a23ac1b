// Image files inside messages, as base64 data URLs (RFC 2397).
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace stretto {

// Rejects every other kind of URL: nothing is fetched or opened. The media type is not trusted, and so not read.
std::vector<std::byte> decode_data_url(std::string_view url);

// The media type comes from the file's first bytes.
std::string make_data_url(std::span<const std::byte> file);

}  // namespace stretto
