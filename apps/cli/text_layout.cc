#include "cli/text_layout.h"

#include <utf8proc.h>

#include "base/format.h"
#include "base/text_file.h"

namespace stretto::cli {
namespace {

constexpr char32_t kStrayByte = 0xFFFFFFFF;
constexpr char32_t kReplacement = 0xFFFD;
constexpr char32_t kControlPictures = 0x2400;
constexpr char32_t kEmojiSelector = 0xFE0F;
constexpr int kTabColumns = 4;

char32_t take_character(std::string_view& text) {
  utf8proc_int32_t character = 0;
  const auto length = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                       static_cast<utf8proc_ssize_t>(text.size()), &character);
  text.remove_prefix(length > 0 ? length : 1);
  return length > 0 ? static_cast<char32_t>(character) : kStrayByte;
}

bool is_high_control(char32_t character) { return character >= 0x7F && character <= 0x9F; }

char32_t take_printable(std::string_view& text) {
  const char32_t character = take_character(text);
  if (character < ' ' && character != '\n' && character != '\t') return kControlPictures + character;
  return character == kStrayByte || is_high_control(character) ? kReplacement : character;
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    if (take_character(text) == kStrayByte) return false;
  }
  return true;
}

std::string printable(std::string_view text) {
  std::string safe;
  while (!text.empty()) append_utf8(safe, take_printable(text));
  return safe;
}

std::string printable_json(std::string_view json) {
  std::string safe;
  while (!json.empty()) {
    const char32_t character = take_character(json);
    if (is_high_control(character)) {
      safe += strformat("\\u{:04x}", static_cast<uint32_t>(character));
    } else {
      append_utf8(safe, character == kStrayByte ? kReplacement : character);
    }
  }
  return safe;
}

void append_cells(std::vector<Cell>& cells, std::string_view text, Ink ink) {
  while (!text.empty()) {
    const char32_t character = take_printable(text);
    if (character == '\t') {
      cells.insert(cells.end(), kTabColumns, {" ", 1, ink});
      continue;
    }
    const int columns = utf8proc_charwidth(static_cast<utf8proc_int32_t>(character));
    const bool combines = columns == 0 && character != '\n' && !cells.empty() && cells.back().text != "\n";
    if (!combines) cells.push_back({"", columns, ink});
    append_utf8(cells.back().text, character);
    // Terminals disagree here, and counting too much only ends a row early.
    if (character == kEmojiSelector) cells.back().columns = 2;
  }
}

std::vector<Row> wrap(std::span<const Cell> cells, int columns) {
  std::vector<Row> rows;
  size_t row_start = 0;
  size_t word_start = 0;
  int row_columns = 0;
  int word_columns = 0;
  const auto end_row = [&](size_t end, size_t next) {
    rows.push_back(cells.subspan(row_start, end - row_start));
    row_start = word_start = next;
  };
  for (size_t at = 0; at < cells.size(); ++at) {
    const Cell& cell = cells[at];
    const bool is_blank = cell.text == " ";
    if (cell.text == "\n" || (is_blank && row_columns >= columns)) {
      end_row(at, at + 1);
      row_columns = word_columns = 0;
      continue;
    }
    // Scripts with wide characters have no blanks between words.
    if (cell.columns > 1) {
      word_start = at;
      word_columns = 0;
    }
    while (row_columns + cell.columns > columns && at > row_start) {
      const bool word_moves = word_start > row_start;
      const size_t end = word_moves ? word_start : at;
      end_row(end, end);
      row_columns = word_columns = word_moves ? word_columns : 0;
    }
    row_columns += cell.columns;
    word_columns += cell.columns;
    if (is_blank) {
      word_start = at + 1;
      word_columns = 0;
    }
  }
  rows.push_back(cells.subspan(row_start));
  return rows;
}

}  // namespace stretto::cli
