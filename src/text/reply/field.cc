#include "text/reply/field.h"

#include <utility>

#include "base/ascii.h"

namespace stretto::reply {
namespace {

constexpr std::string_view kFence = "```";

}  // namespace

void Field::follow_markdown(std::string_view text) {
  for (const char c : text) {
    after_backtick_ = c == '`';
    if (c == '\n') {
      line_.clear();
    } else if (line_.size() < kFence.size() && (!line_.empty() || kBlanks.find(c) == std::string_view::npos)) {
      in_fence_ ^= (line_ += c) == kFence;
    }
  }
}

void Field::release(std::string_view text, std::string& out) {
  const size_t end = verbatim_ || stops_.stopped() ? text.size() : text.find_last_not_of(kBlanks) + 1;
  if (end > 0 || stops_.stopped()) out += std::exchange(trailing_, {});
  out += text.substr(0, end);
  trailing_ += text.substr(end);
}

void Field::write(std::string_view text, std::string& out) {
  if (stops_.stopped()) return;
  follow_markdown(text);
  leading_ += text;
  const size_t word = leading_.find_first_not_of(kBlanks);
  if (!verbatim_ && word == std::string_view::npos && (!started_ || at_marker_)) return;
  if (!verbatim_ && at_marker_ && !started_) {
    const size_t newline = leading_.rfind('\n', word);  // A first line of its own keeps its indentation.
    leading_.erase(0, newline == std::string_view::npos ? word : newline + 1);
  }
  started_ |= word != std::string_view::npos;
  at_marker_ = false;
  const std::string pending = std::exchange(leading_, {});
  release(watches_ ? stops_.push(pending) : pending, out);
}

void Field::note_marker(std::string& out) {
  release(stops_.flush(), out);
  at_marker_ = true;
}

void Field::finish(std::string& out) {
  if (at_marker_) return;
  release(watches_ ? stops_.push(leading_) : leading_, out);
  release(stops_.flush(), out);
  out += std::exchange(trailing_, {});
}

}  // namespace stretto::reply
