#include "grammar/regex/formats.h"

#include <map>

#include "base/format.h"

namespace stretto::grammar {
namespace {

std::map<std::string, std::string, std::less<>> list_formats() {
  const std::string leap_year = R"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)";
  const std::string day = R"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
  const std::string date = R"(([1-9]\d{3}-()" + day + ")|(" + leap_year + ")-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
  const std::string clock = R"(T(\d{1,6}H(\d{1,6}M(\d{1,6}S)?)?|\d{1,6}M(\d{1,6}S)?|\d{1,6}S))";
  const std::string label = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*";
  const std::string domain = "(" + label + R"(\.)+[A-Za-z]{2,12})";
  const std::string host = "(" + domain + "|localhost)";
  const std::string email = R"([A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@)" + domain;
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string ipv4 = "(" + octet + R"(\.){3})" + octet;
  const std::string groups = "([0-9A-Fa-f]{1,4}(:[0-9A-Fa-f]{1,4}){0,2})?";
  const std::string url_text = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*";
  const std::string url_tail = "([/?]" + url_text + ")?(#" + url_text + ")?";
  const std::string uri = "[a-z][a-z0-9+]*://(" + host + "|" + ipv4 + R"()(:\d{1,4})?)" + url_tail +
                          "|(urn:[a-z0-9]+:|mailto:[A-Za-z0-9]|data:[a-z]|file:///)" + url_text;
  const std::string reference = uri + "|(?!//)[A-Za-z0-9._~-]*" + url_tail;
  const std::string pointer = "(/([^/~]|~[01])*)*";
  const auto uuid = [](std::string_view version, std::string_view variant) {
    return strformat("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", "[0-9A-Fa-f]", version, variant);
  };

  std::map<std::string, std::string, std::less<>> formats = {
      {"date", date},
      {"time", time},
      {"date-time", date + "T" + time},
      {"duration", R"(P(\d{1,6}[YMW]|\d{1,6}D()" + clock + ")?|" + clock + ")"},
      {"email", email},
      {"idn-email", email},
      {"hostname", host},
      {"idn-hostname", host},
      {"uri", uri},
      {"iri", uri},
      {"uri-reference", reference},
      {"iri-reference", reference},
      {"uri-template", R"(([A-Za-z0-9._~:/?#&=-]|\{[+#./;?&]?\w+(,\w+)*\})*)"},
      {"ipv4", ipv4},
      {"ipv6", "([0-9A-Fa-f]{1,4}:){7}[0-9A-Fa-f]{1,4}|" + groups + "::" + groups},
      {"json-pointer", pointer},
      {"relative-json-pointer", R"((0|[1-9]{1,4})(#|)" + pointer + ")"},
      {"regex", R"(\^?(([\w .,:@/-]|\\[dwsDWS.]|\[\^?(a-z|A-Z|0-9|[_. ])+\])([*+?]|\{\d\})?|\|)*\$?)"},
      {"uuid", uuid("[0-9A-Fa-f]", "[0-9A-Fa-f]")}};
  for (const char* version : {"1", "3", "4", "5", "6", "7", "8"}) {  // Pydantic's.
    formats[strformat("uuid{}", version)] = uuid(version, "[89ABab]");
  }
  return formats;
}

}  // namespace

std::optional<std::string> format_pattern(std::string_view format) {
  static const auto formats = list_formats();
  const auto found = formats.find(format);
  return found == formats.end() ? std::nullopt : std::optional("^(" + found->second + ")$");
}

}  // namespace stretto::grammar
