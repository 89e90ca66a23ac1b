#include "cli/output.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "base/error.h"

namespace stretto::cli {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

Output Output::results() { return Output(STDOUT_FILENO); }

Output Output::messages() { return Output(STDERR_FILENO); }

Output::Output(int descriptor)
    : descriptor_(descriptor),
      is_terminal_(isatty(descriptor) == 1),
      moves_cursor_(is_terminal_ && variable("TERM") != "dumb"),
      has_colour_(moves_cursor_ && variable("NO_COLOR").empty()) {}

WindowSize Output::size() const {
  winsize window{};
  if (ioctl(descriptor_, TIOCGWINSZ, &window) != 0 || window.ws_col == 0 || window.ws_row == 0) return {};
  return {.columns = window.ws_col, .rows = window.ws_row};
}

void Output::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno == EAGAIN) {
      pollfd writable = {.fd = descriptor_, .events = POLLOUT};
      poll(&writable, 1, -1);
    } else if (errno == EPIPE) {  // Reached when SIGPIPE is ignored.
      std::signal(SIGPIPE, SIG_DFL);
      std::raise(SIGPIPE);
      return;
    } else if (errno != EINTR) {
      if (descriptor_ == STDERR_FILENO) return;
      fail("cannot write to standard output: {}", std::strerror(errno));
    }
  }
}

void Output::write_text(std::string_view text, Ink ink) const {
  if (!is_terminal_) {
    write(text);
  } else if (ink == Ink::kPlain) {
    write(printable(text));
  } else {
    write(strformat("{}{}{}", select(ink), printable(text), select(Ink::kPlain)));
  }
}

void Output::write_json_line(std::string_view json) const { write(printable_json(json) + '\n'); }

std::string Output::paint(Row row) const {
  std::string bytes;
  Ink ink = Ink::kPlain;
  for (const Cell& cell : row) {
    if (cell.ink != ink) bytes += select(cell.ink);
    ink = cell.ink;
    bytes += cell.text;
  }
  if (ink != Ink::kPlain) bytes += select(Ink::kPlain);
  return bytes;
}

std::string_view Output::select(Ink ink) const {
  if (!has_colour_) return "";
  switch (ink) {
    case Ink::kDim: return "\033[0;90m";
    case Ink::kAccent: return "\033[0;36m";
    default: return "\033[0m";
  }
}

void report_error(std::string_view message) {
  std::string line = printable(message);
  std::ranges::replace(line, '\n', ' ');
  Output::messages().write(strformat("stretto: {}\n", line));
}

}  // namespace stretto::cli
