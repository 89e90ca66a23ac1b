#include "text/bpe/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <new>
#include <utility>

#include "base/error.h"
#include "text/utf8.h"

namespace stretto::bpe {
namespace {

// The published patterns pass over a run of blanks a few times; a pattern that needs far more steps is runaway.
constexpr size_t kBaseMatchSteps = 1'000'000;
constexpr size_t kMatchStepsPerByte = 64;

template <class T>
std::unique_ptr<T, void (*)(T*)> own(T* pointer, void (*release)(T*)) {
  if (pointer == nullptr) throw std::bad_alloc();
  return {pointer, release};
}

std::string describe_error(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

[[noreturn]] void refuse(std::string_view construct) {
  fail("'{}' in a regular expression is not supported", construct);
}

// Translates the escape that `rest` begins with, and returns its length.
size_t translate_escape(std::string_view rest, bool in_class, std::string& out) {
  constexpr std::string_view kWordChars = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
  constexpr std::string_view kLatinNumbers = "²³¹¼½¾";  // Word characters to Oniguruma, but only outside a class.
  constexpr std::string_view kOtherMeaning = "bBcCEgGhHiIjJlLMNoOQUVyY";
  if (rest.size() < 2 || kOtherMeaning.find(rest[1]) != std::string_view::npos) refuse(rest.substr(0, 2));
  switch (rest[1]) {
    case 's': out += R"(\p{White_Space})"; return 2;  // PCRE2's own \s adds U+180E.
    case 'S': out += R"(\P{White_Space})"; return 2;
    case 'v': out += R"(\x0B)"; return 2;
    case 'w': out += in_class ? std::string(kWordChars) : strformat("[{}{}]", kWordChars, kLatinNumbers); return 2;
    case 'W':
      if (in_class) refuse(R"([\W])");
      out += strformat("[^{}{}]", kWordChars, kLatinNumbers);
      return 2;
    case 'u': out += strformat("\\x{{{}}}", rest.substr(2, 4)); return 6;
    default: break;
  }
  const bool braced = (rest[1] == 'p' || rest[1] == 'P' || rest[1] == 'x') && rest.substr(2).starts_with('{');
  const size_t size = braced ? std::min(rest.find('}'), rest.size() - 1) + 1 : 2;
  out += rest.substr(0, size);
  return size;
}

std::string translate(std::string_view source) {
  std::string out;
  bool in_class = false;
  for (size_t at = 0; at < source.size();) {
    const std::string_view rest = source.substr(at);
    if (rest[0] == '\\') {
      at += translate_escape(rest, in_class, out);
      continue;
    }
    if (in_class) {
      if (rest[0] == '[') refuse("[[...]]");
      if (rest.starts_with("&&")) refuse("&&");
    } else {
      if (rest.starts_with("}+")) refuse("{n,m}+");
      if (rest.starts_with("(?m")) refuse("(?m");
    }
    if (rest[0] == '[' || rest[0] == ']') in_class = rest[0] == '[';
    out += source[at++];
  }
  return out;
}

}  // namespace

class Pattern::Regex {
 public:
  explicit Regex(const std::string& source) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                              PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr));
    if (!code_) fail("bad regular expression: {}", describe_error(error));
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // Where this fails, pcre2_match interprets the pattern.
  }

  void for_each_match(std::string_view text, const std::function<void(ByteRange)>& visit) const {
    const auto match = own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    const auto context = own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
    pcre2_set_match_limit(context.get(),
                          std::min<size_t>(kBaseMatchSteps + kMatchStepsPerByte * text.size(), INT32_MAX));
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
    for (size_t at = 0; at < text.size();) {
      const int status = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                                     PCRE2_NO_UTF_CHECK, match.get(), context.get());
      if (status == PCRE2_ERROR_NOMATCH) return;
      if (status < 0) fail("the tokenizer's regular expression failed: {}", describe_error(status));
      at = bounds[1];
      if (bounds[0] < at) {
        visit({bounds[0], at});
      } else if (at < text.size()) {
        at += first_char(text.substr(at)).size;
      }
    }
  }

 private:
  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code_{nullptr, pcre2_code_free};
};

Pattern Pattern::literal(std::string text) {
  if (text.empty()) fail("an empty pattern is not supported");
  Pattern pattern;
  pattern.literal_ = std::move(text);
  return pattern;
}

Pattern Pattern::regex(std::string_view source) {
  Pattern pattern;
  pattern.regex_ = std::make_shared<const Regex>(translate(source));
  return pattern;
}

void Pattern::for_each_match(std::string_view text, const std::function<void(ByteRange)>& visit) const {
  if (regex_) return regex_->for_each_match(text, visit);
  for (size_t at = 0; (at = text.find(literal_, at)) != std::string_view::npos; at += literal_.size()) {
    visit({at, at + literal_.size()});
  }
}

}  // namespace stretto::bpe
