#include "text/stop_strings.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/utf8.h"

namespace stretto {

StopStrings::Matcher::Matcher(std::string stop) : text(std::move(stop)), border(text.size() + 1) {
  for (size_t n = 1; n < text.size(); ++n) border[n + 1] = advance(border[n], text[n]);
}

size_t StopStrings::Matcher::advance(size_t length, char next) const {
  while (length > 0 && text[length] != next) length = border[length];
  return text[length] == next ? length + 1 : 0;
}

StopStrings::StopStrings(std::vector<std::string> stops) {
  for (std::string& stop : stops) {
    if (valid_utf8_size(stop) < stop.size()) reject("a stop string is not valid UTF-8");
    if (!stop.empty()) matchers_.emplace_back(std::move(stop));
  }
}

std::string StopStrings::push(std::string_view text) {
  if (stopped() || text.empty()) return {};
  size_t longest_partial = 0;
  for (const char next : text) {
    held_ += next;
    longest_partial = 0;
    size_t longest_complete = 0;
    for (Matcher& matcher : matchers_) {
      matcher.matched = matcher.advance(matcher.matched, next);
      longest_partial = std::max(longest_partial, matcher.matched);
      if (matcher.matched == matcher.text.size()) longest_complete = std::max(longest_complete, matcher.matched);
    }
    if (longest_complete > 0) {
      match_ = held_.substr(held_.size() - longest_complete);
      held_.resize(held_.size() - longest_complete);
      return std::exchange(held_, {});
    }
  }
  std::string released = held_.substr(0, held_.size() - longest_partial);
  held_.erase(0, released.size());
  return released;
}

std::string StopStrings::flush() {
  for (Matcher& matcher : matchers_) matcher.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace stretto
