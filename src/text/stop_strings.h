#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace stretto {

// Cuts a stream of text at the first stop string to be completed; of several that end together, at the longest. The
// result does not depend on how the stream is divided. Empty stop strings are ignored.
class StopStrings {
 public:
  explicit StopStrings(std::vector<std::string> stops);

  // Returns the text that can no longer be part of a stop string. Nothing follows a match.
  std::string push(std::string_view text);

  // Returns what was held back, and starts afresh unless stopped.
  std::string flush();

  bool stopped() const { return !match_.empty(); }
  const std::string& match() const { return match_; }  // The stop string that was found, if any.

 private:
  // A Knuth-Morris-Pratt matcher, so that time is linear however a stop string repeats itself.
  struct Matcher {
    explicit Matcher(std::string stop);
    size_t advance(size_t length, char next) const;

    std::string text;
    std::vector<size_t> border;  // border[n]: the longest proper prefix of text[0, n) that is also its suffix.
    size_t matched = 0;
  };

  std::vector<Matcher> matchers_;
  std::string held_;
  std::string match_;
};

}  // namespace stretto
