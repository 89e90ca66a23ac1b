#include "checkpoint/hub/settings.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "base/ascii.h"
#include "base/error.h"
#include "base/home.h"
#include "base/text_file.h"
#include "checkpoint/file.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

constexpr int kDefaultTimeoutS = 10;

bool is_on(std::initializer_list<const char*> names) {
  const std::string value = lower_case(environment_value(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

// With $NAME, ${NAME} and ~ replaced, as huggingface_hub does. A variable that is not set stays as it is.
std::filesystem::path expand_path(std::string_view text) {
  const auto in_name = [](char letter) { return is_name_character(letter) && letter != '-' && letter != '.'; };
  std::string path;
  for (size_t dollar = text.find('$'); dollar != std::string_view::npos; dollar = text.find('$')) {
    path += text.substr(0, dollar);
    text.remove_prefix(dollar + 1);
    const size_t braces = text.starts_with('{') ? 1 : 0;
    const std::string name(text.begin() + braces, std::find_if_not(text.begin() + braces, text.end(), in_name));
    const bool closed = braces == 0 || text.substr(1 + name.size()).starts_with('}');
    const char* value = closed ? std::getenv(name.c_str()) : nullptr;
    path += value != nullptr ? value : "$";
    if (value != nullptr) text.remove_prefix(name.size() + 2 * braces);
  }
  return expand_home(path += text);
}

int timeout_s(const char* name) {
  const std::string text = environment_value({name}, "0");
  int seconds = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (error != std::errc() || end != text.data() + text.size() || seconds < 0) {
    fail("{} is {}, but must be a whole number of seconds", name, printable(text));
  }
  return seconds == 0 ? kDefaultTimeoutS : seconds;
}

}  // namespace

std::string environment_value(std::initializer_list<const char*> names, const std::string& fallback) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

HubSettings HubSettings::from_environment() {
  const std::string home =
      environment_value({"HF_HOME"}, environment_value({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface");
  std::string endpoint = environment_value({"HF_ENDPOINT"}, "https://huggingface.co");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  if (!endpoint.starts_with("https://") && !endpoint.starts_with("http://")) {
    fail("HF_ENDPOINT must start with https:// or http://");
  }
  return {.endpoint = endpoint,
          .cache = expand_path(environment_value({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home + "/hub")),
          .token_file = expand_path(environment_value({"HF_TOKEN_PATH"}, home + "/token")),
          .offline = is_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
          .metadata_timeout_s = timeout_s("HF_HUB_ETAG_TIMEOUT"),
          .download_timeout_s = timeout_s("HF_HUB_DOWNLOAD_TIMEOUT")};
}

std::string HubSettings::read_token() const {
  if (is_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return "";
  std::string text = environment_value({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (text.empty() && is_file(token_file)) text = read_text_file(token_file);
  const std::string_view token = trim(text);
  if (std::ranges::any_of(token, [](unsigned char letter) { return letter <= ' ' || letter > '~'; })) {
    fail("the Hub token (HF_TOKEN, or else {}) holds a blank or a character that no token has", token_file.string());
  }
  return std::string(token);
}

}  // namespace stretto
