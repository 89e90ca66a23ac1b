#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/error.h"

namespace stretto {

// Replaces a leading ~, which a shell leaves alone in quotes and after `=`.
inline std::filesystem::path expand_home(std::string_view path) {
  if (path != "~" && !path.starts_with("~/")) return path;
  const char* home = std::getenv("HOME");
  if (home == nullptr) fail("cannot find {}: HOME is not set", path);
  return home + std::string(path.substr(1));
}

}  // namespace stretto
