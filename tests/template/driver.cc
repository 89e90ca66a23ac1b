// Renders chat templates for the Python tests: one JSON request a line in, one JSON answer a line out.
#include <iostream>
#include <string>

#include "base/json.h"
#include "text/chat_template.h"

namespace stretto {
namespace {

Json answer(const Json& request) {
  const std::optional<ChatTemplate> chat_template =
      request.contains("folder") ? ChatTemplate::load(request.at("folder").get<std::string>())
                                 : ChatTemplate(request.at("source").get<std::string>(), nullptr);
  if (!chat_template) return nullptr;
  const MarkedText rendered =
      chat_template->render(request.at("messages"), request.at("tools"), request.at("variables"));
  Json untrusted = Json::array();
  for (const ByteRange& range : rendered.untrusted) untrusted.push_back({range.begin, range.end});
  return {{"text", rendered.text}, {"untrusted", untrusted}, {"iterates_content", chat_template->iterates_content()}};
}

Json answer_or_error(const std::string& line) {
  try {
    return answer(parse_json(line, "the request"));
  } catch (const Error& error) {
    return {{error.kind() == ErrorKind::kInvalidArgument ? "rejected" : "failed", error.what()}};
  }
}

}  // namespace
}  // namespace stretto

int main() {  // NOLINT(bugprone-exception-escape): any other exception should fail the test that caused it.
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << stretto::dump_json(stretto::answer_or_error(line)) << '\n' << std::flush;
  }
}
