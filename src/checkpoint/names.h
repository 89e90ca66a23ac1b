// Checks on names and text that come from a checkpoint or a server, and so cannot be trusted.
#pragma once

#include <string>
#include <string_view>

namespace stretto {

// Short and on one line, for a message.
std::string printable(std::string_view text);

// An ASCII letter, a digit or one of "-._".
bool is_name_character(char letter);

// Whether this relative path stays inside whatever folder it is joined to.
bool stays_inside(std::string_view path);

}  // namespace stretto
