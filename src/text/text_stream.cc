#include "text/text_stream.h"

#include <string_view>
#include <utility>

#include "text/utf8.h"

namespace stretto {
namespace {

constexpr std::string_view kReplacement = "\uFFFD";

}  // namespace

std::string TextStream::push(Token token) {
  const std::string_view bytes = tokenizer_->bytes(token);
  if (bytes.empty() || (skip_special_tokens_ && tokenizer_->is_special(token))) return {};
  if (std::exchange(started_, true)) {
    unfinished_ += bytes;
  } else {
    unfinished_ = tokenizer_->opening_bytes(token);
  }

  std::string text;
  size_t at = 0;
  while (at < unfinished_.size()) {
    const std::string_view rest = std::string_view(unfinished_).substr(at);
    const Utf8Char next = first_char(rest);
    if (next.status == Utf8Char::Status::kCutOff) break;
    text += next.status == Utf8Char::Status::kValid ? rest.substr(0, next.size) : kReplacement;
    at += next.size;
  }
  unfinished_.erase(0, at);
  return text;
}

std::string TextStream::flush() { return std::string(std::exchange(unfinished_, {}).empty() ? "" : kReplacement); }

}  // namespace stretto
