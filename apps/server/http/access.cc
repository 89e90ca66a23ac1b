#include "server/http/access.h"

#include <arpa/inet.h>

#include <algorithm>

#include "base/error.h"

namespace stretto::server {
namespace {

std::string lowercase(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return text;
}

bool allows(const std::vector<std::string>& list, const std::string& item) {
  return std::ranges::any_of(list, [&item](const std::string& entry) { return entry == "*" || entry == item; });
}

// "example.com" of "example.com:80", and "::1" of "[::1]:80".
std::string without_port(const std::string& host) {
  return host.starts_with('[') ? host.substr(1, host.find(']') - 1) : host.substr(0, host.find(':'));
}

bool is_address(const std::string& name) {
  in6_addr address{};
  return inet_pton(AF_INET, name.c_str(), &address) == 1 || inet_pton(AF_INET6, name.c_str(), &address) == 1;
}

// The time depends on the length of `given` alone. `secret` is not empty.
bool equals_secret(std::string_view given, std::string_view secret) {
  volatile size_t difference = given.size() ^ secret.size();
  for (size_t i = 0; i < given.size(); ++i) {
    difference = difference | static_cast<unsigned char>(given[i] ^ secret[i % secret.size()]);
  }
  return difference == 0;
}

}  // namespace

AccessRules Access::normalized(AccessRules rules) {
  if (!std::ranges::all_of(rules.api_key, [](char letter) { return letter > ' ' && letter <= '~'; })) {
    reject("the API key may hold only visible ASCII characters, without spaces");
  }
  for (std::string& origin : rules.origins) {
    origin = lowercase(origin);
    if (origin.ends_with('/')) origin.pop_back();
    const size_t scheme_end = origin.find("://");
    if (origin != "*" && (scheme_end == std::string::npos || origin.find('/', scheme_end + 3) != std::string::npos)) {
      reject("an allowed origin looks like https://chat.example.com or http://localhost:3000, not '{}'", origin);
    }
  }
  for (std::string& host : rules.hosts) {
    if (host.empty() || host.find('/') != std::string::npos) {
      reject("an allowed host is a name such as llm.example.com, not '{}'", host);
    }
    host = without_port(lowercase(host));
  }
  return rules;
}

Access::Access(AccessRules rules, bool on_loopback) : rules_(std::move(rules)), on_loopback_(on_loopback) {}

// Nobody outside can make these names resolve: .internal is reserved for private use, as by Docker.
bool Access::is_own_name(const std::string& name) const {
  return name.empty() || name == "localhost" || name.ends_with(".localhost") || name.ends_with(".internal") ||
         is_address(name) || allows(rules_.hosts, name);
}

void Access::check_site(const HttpRequest& request) const {
  const std::string host = lowercase(request.header("Host"));
  const std::string origin = lowercase(request.header("Origin"));
  const bool from_page = !origin.empty();
  if (from_page && allows(rules_.origins, origin)) return;
  if (from_page && origin != "http://" + host && origin != "https://" + host) {
    throw HttpError(403, strformat("pages of {:.200} may not call this server; see --allow-origin", origin));
  }
  // A site that points its own name at this machine (DNS rebinding) passes for the same origin, but it has no key.
  // On a network, programs reach the server by names that it cannot know, so there only pages are held to this.
  const std::string name = without_port(host);
  if (rules_.api_key.empty() && (on_loopback_ || from_page) && !is_own_name(name)) {
    throw HttpError(403, strformat("this server does not answer to the name {:.200}; see --allow-host", name));
  }
}

void Access::check_key(const HttpRequest& request) const {
  if (rules_.api_key.empty()) return;
  constexpr std::string_view kScheme = "bearer ";
  const std::string authorization = request.header("Authorization");
  const bool is_bearer = lowercase(authorization.substr(0, kScheme.size())) == kScheme;
  const std::string bearer_key = is_bearer ? authorization.substr(kScheme.size()) : "";
  const std::string header_key = request.header("X-Api-Key");  // Anthropic's clients send this one, or both.
  if (bearer_key.empty() && header_key.empty()) {
    throw HttpError(401, "this server needs an API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`", "",
                    "invalid_api_key");
  }
  if (!equals_secret(bearer_key, rules_.api_key) && !equals_secret(header_key, rules_.api_key)) {
    throw HttpError(401, "the API key is wrong", "", "invalid_api_key");
  }
}

void Access::share(const HttpRequest& request, HttpResponse& response) const {
  if (rules_.origins.empty()) return;
  response.headers.emplace_back("Vary", "Origin");
  const std::string origin = request.header("Origin");
  if (origin.empty() || !allows(rules_.origins, lowercase(origin))) return;
  response.headers.emplace_back("Access-Control-Allow-Origin", origin);
  response.headers.emplace_back("Access-Control-Expose-Headers", "Retry-After, X-Request-Id, Request-Id");
  if (request.method != "OPTIONS") return;
  response.headers.emplace_back("Access-Control-Allow-Methods", "GET, POST");
  response.headers.emplace_back("Access-Control-Allow-Headers", request.header("Access-Control-Request-Headers"));
  response.headers.emplace_back("Access-Control-Max-Age", "600");
}

}  // namespace stretto::server
