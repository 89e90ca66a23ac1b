// The members of a JSON object in a request. A wire format takes out those that it knows and renames others; what is
// left goes to the engine, which checks it.
#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace stretto::server {

// A feature that Stretto lacks, and the value, as JSON, with which a client asks for none of it.
struct MissingFeature {
  std::string_view field;
  std::string_view neutral;  // Empty if every value is refused.
  std::string_view advice;
};

// A null counts as an absent member. Every refusal is an HttpError that names the member by its path.
class Fields {
 public:
  static Fields parse(std::string_view body);

  // `path` says where the object is in the request, such as "messages[2]". A null is an empty object.
  Fields(Json object, std::string path);

  bool empty() const { return members_.empty(); }
  bool has(std::string_view name) const { return members_.contains(name); }
  const Json& peek(std::string_view name) const;  // Null if it is absent, as for `take`.

  Json take(std::string_view name);
  bool take_flag(std::string_view name, bool fallback = false);
  std::optional<int> take_count(std::string_view name, int least, int most);
  std::string take_string(std::string_view name, std::optional<std::string_view> fallback = std::nullopt);
  std::string take_choice(std::string_view name, std::initializer_list<std::string_view> choices,
                          std::optional<std::string_view> fallback = std::nullopt);
  Fields take_object(std::string_view name);
  std::vector<Fields> take_objects(std::string_view name);  // From a list.

  void drop(std::initializer_list<std::string_view> names);
  void drop_neutral(std::span<const MissingFeature> features);  // Refuses any other value.
  void check_all_taken() const;

  void set(std::string_view name, Json value);
  void set_default(std::string_view name, Json value);
  void rename(std::string_view from, std::string_view to);

  [[noreturn]] void refuse(std::string_view name, std::string_view problem) const;

  Json release() &&;

 private:
  std::string path_of(std::string_view name) const;

  std::map<std::string, Json, std::less<>> members_;
  std::string path_;
};

}  // namespace stretto::server
