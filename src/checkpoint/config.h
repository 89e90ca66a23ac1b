#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

namespace stretto {

// An object in a checkpoint's JSON file, read with errors that name the file and the key. A null counts as absent.
// T is bool, int, double or std::string, or a std::vector of the last three. One of int also takes a lone integer.
class Config {
 public:
  Config();  // Empty.
  Config(Json object, std::string name);
  static Config load(const std::filesystem::path& file);
  static Config parse(std::string_view text, std::string name);

  bool has(std::string_view key) const;
  bool is_null(std::string_view key) const;  // Present, and null.
  template <class T>
  std::optional<T> find(std::string_view key) const;
  template <class T>
  T get(std::string_view key) const;
  template <class T>
  T get(std::string_view key, T fallback) const {
    return find<T>(key).value_or(std::move(fallback));
  }

  // A dimension: an integer from 1 to 2^24.
  int size(std::string_view key) const;
  int size(std::string_view key, int fallback) const;

  Config child(std::string_view key) const;          // Empty if absent.
  const std::string& name() const { return name_; }  // "config.json", "config.json: text_config".
  const Json& json() const { return *json_; }

 private:
  std::shared_ptr<const Json> json_;
  std::string name_;
};

}  // namespace stretto
