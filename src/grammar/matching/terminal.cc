#include "grammar/matching/terminal.h"

#include <algorithm>
#include <cctype>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace stretto::grammar {
namespace {

constexpr size_t kMaxCountingWork = 4'000'000;

// What a cursor expects next. The three kinds of UTF-8 character are numbered by their bytes after the first.
enum Phase : uint8_t {
  kCharacter,
  kTwoBytes,
  kThreeBytes,
  kFourBytes,
  kEscape,
  kHex,
  kPairBackslash,  // These three are in the second half of a surrogate pair.
  kPairU,
  kPairHex,
  kClosed,
};

constexpr char32_t kHighSurrogate = 0xD800;
constexpr char32_t kLowSurrogate = 0xDC00;
constexpr char32_t kSurrogateMask = 0x3FF;

char32_t join_surrogates(char32_t high, char32_t low) {
  return 0x10000 + ((high & kSurrogateMask) << 10 | (low & kSurrogateMask));
}

}  // namespace

Terminal::Terminal(std::shared_ptr<const Dfa> dfa, const std::string& language, const TerminalForm& form,
                   MarkerTexts markers)
    : dfa_(std::move(dfa)),
      form_(form),
      markers_(std::move(markers)),
      key_(strformat("{} {} {}", static_cast<int>(form.encoding), int{form.closer}, language)) {
  if (form.least * dfa_->next.size() > kMaxCountingWork) reject("minLength cannot be enforced: it is too large");
  find_shortest();
}

void Terminal::find_shortest() {
  const int states = dfa_->states();
  shortest_.assign(static_cast<size_t>(form_.least + 1) * states, kUnbounded);
  std::vector<std::vector<int>> sources(states);
  std::vector<int> queue;
  for (int state = 0; state < states; ++state) {
    for (int char_class = 0; char_class < dfa_->classes; ++char_class) {
      if (const int next = dfa_->by_class(state, char_class); next != Dfa::kDead) sources[next].push_back(state);
    }
    if (!dfa_->accepting[state]) continue;
    shortest_[state] = 0;
    queue.push_back(state);
  }
  for (size_t i = 0; i < queue.size(); ++i) {
    for (const int source : sources[queue[i]]) {
      if (shortest_[source] != kUnbounded) continue;
      shortest_[source] = shortest_[queue[i]] + 1;
      queue.push_back(source);
    }
  }
  for (size_t at = 0; at < shortest_.size(); ++at) {
    if (shortest_[at] == kUnbounded) continue;
    longest_shortest_ = std::max(longest_shortest_, shortest_[at]);
    const size_t next_row = at - at % states + states;
    if (next_row == shortest_.size()) continue;
    for (const int source : sources[at % states]) {
      shortest_[next_row + source] = std::min(shortest_[next_row + source], shortest_[at] + 1);
    }
  }
}

bool Terminal::can_finish(int state, int least, int most) const {
  if (state == Dfa::kDead) return false;
  const int shortest = shortest_[std::max(least, 0) * dfa_->states() + state];
  return shortest != kUnbounded && shortest <= most;
}

bool Terminal::can_take(const Cursor& cursor, char32_t first, char32_t last) const {
  if (first > std::min(last, kLastChar)) return false;
  for (size_t i = dfa_->interval_of(first); i < dfa_->firsts.size() && dfa_->firsts[i] <= last; ++i) {
    const int next = dfa_->by_class(cursor.state, dfa_->interval_classes[i]);
    if (can_finish(next, cursor.least - 1, cursor.most - 1)) return true;
  }
  return false;
}

bool Terminal::take(Cursor& cursor, char32_t c) const {
  cursor = {dfa_->after(cursor.state, c), std::max(cursor.least - 1, 0), cursor.most - (cursor.most != kUnbounded)};
  return can_finish(cursor.state, cursor.least, cursor.most);
}

bool Terminal::begin_char(Cursor& cursor, uint8_t byte) const {
  if (form_.closer != 0 && byte == static_cast<uint8_t>(form_.closer)) {
    const bool may_end = cursor.least == 0 && dfa_->accepting[cursor.state];
    cursor = {.phase = kClosed};
    return may_end;
  }
  if (form_.encoding == Encoding::kBytes) return take(cursor, byte);
  if (is_marker_byte(static_cast<char>(byte))) {
    const std::string& text = markers_[byte];
    return !text.empty() && std::ranges::all_of(text, [&](char c) { return step(cursor, c); }) &&
           cursor.phase != kClosed;
  }
  if (form_.encoding == Encoding::kJson && (byte < ' ' || byte == '\\')) {
    cursor.phase = kEscape;
    return byte == '\\' && can_take(cursor, 0, kLastChar);
  }
  if (byte < 0x80) return take(cursor, byte);
  if (byte < 0xC0 || byte >= 0xF8) return false;
  cursor.phase = cursor.left = byte < 0xE0 ? kTwoBytes : byte < 0xF0 ? kThreeBytes : kFourBytes;
  cursor.bits = byte & 0x3F >> cursor.left;
  return continue_utf8(cursor);
}

bool Terminal::continue_utf8(Cursor& cursor) const {
  if (cursor.left == 0) return take(cursor, cursor.bits);
  constexpr char32_t kFirstOfSize[] = {0, 0x80, 0x800, 0x10000};  // Anything below is an overlong form.
  const char32_t first = cursor.bits << 6 * cursor.left;
  return can_take(cursor, std::max(first, kFirstOfSize[cursor.phase]), first | ((1U << 6 * cursor.left) - 1));
}

// In the second half of a pair, `bits` holds the first half above the digits.
bool Terminal::continue_hex(Cursor& cursor) const {
  const char32_t bits = cursor.bits << 4 * cursor.left;
  const char32_t first = bits & 0xFFFF;
  const char32_t last = first | ((1U << 4 * cursor.left) - 1);
  const char32_t half = cursor.phase == kHex ? kHighSurrogate : kLowSurrogate;
  const char32_t first_half = std::max(first, half);
  const char32_t last_half = std::min<char32_t>(last, half | kSurrogateMask);
  const bool may_be_half = first_half <= last_half;
  if (cursor.phase == kPairHex) {
    if (!may_be_half) return false;
    const char32_t c = join_surrogates(bits >> 16, first_half);
    return cursor.left == 0 ? take(cursor, c) : can_take(cursor, c, join_surrogates(bits >> 16, last_half));
  }
  if (cursor.left == 0 && !may_be_half) return take(cursor, first);
  if (cursor.left == 0) cursor.phase = kPairBackslash;
  return can_take(cursor, first, last) ||
         (may_be_half && can_take(cursor, join_surrogates(first_half, 0), join_surrogates(last_half, kSurrogateMask)));
}

bool Terminal::step(Cursor& cursor, uint8_t byte) const {
  switch (cursor.phase) {
    case kCharacter: return begin_char(cursor, byte);
    case kClosed: return false;
    case kPairBackslash: cursor.phase = kPairU; return byte == '\\';
    case kPairU:
    case kEscape: {
      if (byte == 'u') {
        cursor.phase = cursor.phase == kEscape ? kHex : kPairHex;
        cursor.left = 4;
        return true;
      }
      const size_t escape = std::string_view(R"("\/bfnrt)").find(static_cast<char>(byte));
      return cursor.phase == kEscape && escape != std::string_view::npos && take(cursor, "\"\\/\b\f\n\r\t"[escape]);
    }
    case kHex:
    case kPairHex:
      if (byte >= 0x80 || std::isxdigit(byte) == 0) return false;
      cursor.bits = cursor.bits << 4 | (byte <= '9' ? byte - '0' : (byte | 0x20) - 'a' + 10);
      --cursor.left;
      return continue_hex(cursor);
    default:
      cursor.bits = cursor.bits << 6 | (byte & 0x3F);
      --cursor.left;
      return (byte & 0xC0) == 0x80 && continue_utf8(cursor);
  }
}

bool Terminal::is_complete(const Cursor& cursor) const {
  if (form_.closer != 0) return cursor.phase == kClosed;
  return cursor.phase == kCharacter && cursor.least == 0 && dfa_->accepting[cursor.state];
}

bool Terminal::can_continue(const Cursor& cursor) const {
  return !is_complete(cursor) || (form_.closer == 0 && can_take(cursor, 0, kLastChar));
}

Cursor Terminal::without_far_limit(Cursor cursor, int bytes) const {
  if (cursor.most - bytes > longest_shortest_) cursor.most = kUnbounded;
  return cursor;
}

}  // namespace stretto::grammar
