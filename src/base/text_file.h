// Text files as editors save them.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace stretto {

// To UTF-8 without a byte-order mark, from UTF-8 or from UTF-16 of either byte order.
std::string decode_text(std::string bytes);

// The whole file through decode_text. Throws unless it is a regular file of at most 256 MiB, and no Git LFS pointer.
std::string read_text_file(const std::filesystem::path& path);

// Throws if `contents` is the stub that git leaves for a large file when Git LFS is not installed.
void refuse_lfs_pointer(std::string_view contents, std::string_view file);

// Appends the UTF-8 form of a code point.
void append_utf8(std::string& text, char32_t code_point);

}  // namespace stretto
