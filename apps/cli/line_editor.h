#pragma once

#include <histedit.h>

#include <memory>
#include <optional>
#include <string>

namespace stretto::cli {

// Reads messages from a terminal, with editing and a history that lasts as long as the object.
class LineEditor {
 public:
  LineEditor();
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;

  // A line, or several if they were pasted or end in a backslash. Empty after Ctrl-C; nothing after Ctrl-D.
  std::optional<std::string> read_message();

 private:
  std::unique_ptr<History, void (*)(History*)> history_;
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor_;
  std::string prompt_;
};

}  // namespace stretto::cli
