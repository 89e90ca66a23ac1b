// Checks on names and text that come from a checkpoint or a server, and so cannot be trusted.
#pragma once

#include <string>
#include <string_view>

namespace stretto {

// Short and on one line, for a message.
std::string printable(std::string_view text);

// These know ASCII only, whatever the locale.
std::string lower_case(std::string_view text);
std::string_view trim(std::string_view text);
bool is_name_character(char letter);  // A letter, a digit or one of "-._".

// Whether this relative path stays inside whatever folder it is joined to.
bool stays_inside(std::string_view path);

// Throws if `contents` is the stub that git leaves for a large file when Git LFS is not installed.
void refuse_lfs_pointer(std::string_view contents, std::string_view file);

}  // namespace stretto
