#pragma once

#include <filesystem>
#include <initializer_list>
#include <string>

namespace stretto {

// What the environment says about the Hub, by the rules of huggingface_hub.
struct HubSettings {
  static HubSettings from_environment();

  // Empty if there is none. It is read only when a request is due.
  std::string read_token() const;

  std::string endpoint;  // Without a trailing slash.
  std::filesystem::path cache;
  std::filesystem::path token_file;
  bool offline = false;
  int metadata_timeout_s = 0;
  int download_timeout_s = 0;
};

// The first of these variables that is set and not empty, or else `fallback`.
std::string environment_value(std::initializer_list<const char*> names, const std::string& fallback = "");

}  // namespace stretto
