#include "server/wire/wire_format.h"

#include <random>
#include <variant>

#include "base/format.h"

namespace stretto::server {

void EventStream::add(const Json& data) { bytes += strformat("data: {}\n\n", dump_json(data)); }

void EventStream::add_named(const Json& data) {
  bytes += strformat("event: {}\n", data.at("type").get_ref<const std::string&>());
  add(data);
}

std::string make_id(std::string_view prefix) {
  constexpr std::string_view kLetters = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  thread_local std::random_device random;
  std::string id(prefix);
  for (int word = 0; word < 6; ++word) {
    for (size_t bits = random(), i = 0; i < 4; ++i, bits /= kLetters.size()) id += kLetters[bits % kLetters.size()];
  }
  return id;
}

Json format_stats(const Result& result) {
  Json stats = Json::object();
  for (const auto& [name, statistic] : result.stats) {
    stats[name] = std::visit([](const auto& value) { return Json(value); }, statistic);
  }
  return stats;
}

}  // namespace stretto::server
