#include "cli/input.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/home.h"
#include "base/text_file.h"

namespace stretto::cli {
namespace {

constexpr std::chrono::milliseconds kForever{-1};
constexpr std::string_view kLittleEndianMark = "\xFF\xFE";
constexpr std::string_view kBigEndianMark = "\xFE\xFF";

bool wait_until_readable(int descriptor, std::chrono::milliseconds timeout) {
  pollfd readable = {.fd = descriptor, .events = POLLIN};
  return poll(&readable, 1, static_cast<int>(timeout.count())) > 0;
}

// Without a mark, UTF-16 shows by the zero byte of a first character that is ASCII.
std::string_view detect_utf16(std::string_view start) {
  if (start.size() < 2) return "";
  if (start.starts_with(kLittleEndianMark) || (start[0] != 0 && start[1] == 0)) return kLittleEndianMark;
  if (start.starts_with(kBigEndianMark) || (start[0] == 0 && start[1] != 0)) return kBigEndianMark;
  return "";
}

}  // namespace

bool input_is_waiting() { return wait_until_readable(STDIN_FILENO, {}); }

Input::Input(std::string_view path) : name_(path == kStandardInput ? "standard input" : path) {
  descriptor_ = path == kStandardInput ? dup(STDIN_FILENO) : open(expand_home(path).c_str(), O_RDONLY);
  if (descriptor_ < 0) fail("cannot read {}: {}", name_, std::strerror(errno));
}

Input::~Input() { close(descriptor_); }

std::string Input::read_bytes() {
  while (!ended_) fill(kForever);
  return std::move(buffer_);
}

std::string Input::read_text() {
  std::string text;
  while (!exhausted()) {
    if (const std::optional<std::string> line = read_line(kForever)) text += (line_number_ > 1 ? "\n" : "") + *line;
    check_size(text.size());
  }
  return text;
}

std::optional<std::string> Input::read_line(std::chrono::milliseconds timeout) {
  std::optional<std::string> line = take_line();
  while (!line && !ended_ && fill(timeout)) line = take_line();
  return line;
}

bool Input::fill(std::chrono::milliseconds timeout) {
  if (!wait_until_readable(descriptor_, timeout)) return false;
  buffer_.erase(0, line_start_);
  scanned_ -= std::exchange(line_start_, 0);
  check_size(buffer_.size());
  std::array<char, 1 << 16> block;
  const ssize_t count = read(descriptor_, block.data(), block.size());
  if (count < 0 && (errno == EINTR || errno == EAGAIN)) return false;
  if (count < 0) fail("cannot read {}: {}", name_, std::strerror(errno));
  buffer_.append(block.data(), count);
  ended_ = count == 0;
  return true;
}

std::optional<std::string> Input::take_line() {
  if (!utf16_mark_) {
    if (buffer_.size() < 2 && !ended_) return std::nullopt;
    utf16_mark_ = detect_utf16(buffer_);
    if (buffer_.starts_with(*utf16_mark_)) line_start_ = scanned_ = utf16_mark_->size();
  }
  const std::string_view mark = *utf16_mark_;
  const size_t unit = mark.empty() ? 1 : 2;
  const size_t low = mark == kBigEndianMark ? 1 : 0;
  const auto cut = [&](size_t end) {
    const size_t start = std::exchange(line_start_, scanned_);
    ++line_number_;
    return decode_text(std::string(mark).append(buffer_, start, end - start));
  };
  while (scanned_ + unit <= buffer_.size()) {
    const size_t at = std::exchange(scanned_, scanned_ + unit);
    const char ascii = unit == 1 || buffer_[at + 1 - low] == 0 ? buffer_[at + low] : '\0';
    if (std::exchange(after_return_, ascii == '\r') && ascii == '\n') {
      line_start_ = scanned_;
    } else if (ascii == '\r' || ascii == '\n') {
      return cut(at);
    }
  }
  if (!ended_ || exhausted()) return std::nullopt;
  scanned_ = buffer_.size();
  return cut(scanned_);
}

void Input::check_size(size_t bytes) const {
  if (bytes > kMaxInputBytes) fail("{} holds more than {} MiB in one piece", name_, kMaxInputBytes >> 20);
}

}  // namespace stretto::cli
