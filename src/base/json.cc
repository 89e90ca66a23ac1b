#include "base/json.h"

#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "base/json_ref.h"

namespace stretto {
namespace {

// Builds the document from parser events. The library's own builder searches an ordered object for every new key,
// which is quadratic, and has no depth limit.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  Json root;
  std::string problem;

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }

  bool key(string_t& name) override {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_array() override { return close(std::move(open_.back().values)); }

  bool end_object() override {
    Container& members = open_.back();
    Json::object_t object;
    object.reserve(members.keys.size());
    std::unordered_map<std::string_view, Json*> seen;
    for (size_t i = 0; i < members.keys.size(); ++i) {
      Json*& value = seen[members.keys[i]];
      if (value == nullptr) value = &object.emplace_back(members.keys[i], nullptr).second;
      *value = std::move(members.values[i]);  // The last of two equal keys wins.
    }
    return close(std::move(object));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view message = error.what();
    problem = message.substr(message.find("] ") + 2, 200);
    return false;
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool add(Json value) {
    if (open_.empty()) {
      root = std::move(value);
    } else {
      open_.back().values.push_back(std::move(value));
    }
    return true;
  }

  bool open() {
    open_.emplace_back();
    if (open_.size() <= kMaxJsonDepth) return true;
    problem = strformat("nested deeper than {} levels", kMaxJsonDepth);
    return false;
  }

  bool close(Json value) {
    open_.pop_back();
    return add(std::move(value));
  }

  std::vector<Container> open_;
};

// Clients that cut text by UTF-16 units send half an emoji, such as "\ud83d". Each such escape becomes U+FFFD.
std::string without_lone_surrogates(std::string_view text) {
  const auto is_half = [&](size_t at, std::string_view third_digits) {
    return at + 6 <= text.size() && (text.substr(at, 3) == "\\ud" || text.substr(at, 3) == "\\uD") &&
           third_digits.find(text[at + 3]) != std::string_view::npos &&
           text.substr(at + 4, 2).find_first_not_of("0123456789abcdefABCDEF") == std::string_view::npos;
  };
  std::string mended(text);
  for (size_t at = text.find('\\'); at != std::string_view::npos; at = text.find('\\', at + 2)) {
    if (is_half(at, "89abAB") && is_half(at + 6, "cdefCDEF")) {
      at += 6;
    } else if (is_half(at, "89abcdefABCDEF")) {
      mended.replace(at + 2, 4, "fffd");
    }
  }
  return mended;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view what, ErrorKind kind) {
  Builder builder;
  if (Json::sax_parse(text, &builder)) return std::move(builder.root);
  if (const std::string mended = without_lone_surrogates(text); mended != text) return parse_json(mended, what, kind);
  throw_error(kind, strformat("{} is not valid JSON: {}", what, builder.problem));
}

std::string dump_json(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

const Json& or_null(const JsonRef& value) {
  static const Json null;
  return value ? *value : null;
}

}  // namespace stretto
