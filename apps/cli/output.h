#pragma once

#include <string>
#include <string_view>

#include "cli/text_layout.h"

namespace stretto::cli {

struct WindowSize {
  int columns = 80;
  int rows = 24;

  bool operator==(const WindowSize&) const = default;
};

// Standard output or standard error, unbuffered.
class Output {
 public:
  static Output results();
  static Output messages();

  int descriptor() const { return descriptor_; }
  bool is_terminal() const { return is_terminal_; }
  bool moves_cursor() const { return moves_cursor_; }
  bool has_colour() const { return has_colour_; }
  WindowSize size() const;

  // For the program's own text. Throws if results cannot be written; a closed pipe ends the process quietly.
  void write(std::string_view bytes) const;

  // For anyone else's text: exact in a file or a pipe, and printable on a terminal.
  void write_text(std::string_view text, Ink ink = Ink::kPlain) const;

  void write_json_line(std::string_view json) const;

  // The bytes that show `row` here.
  std::string paint(Row row) const;

 private:
  explicit Output(int descriptor);

  std::string_view select(Ink ink) const;

  int descriptor_;
  bool is_terminal_;
  bool moves_cursor_;
  bool has_colour_;
};

// One line on standard error.
void report_error(std::string_view message);

}  // namespace stretto::cli
