// From untrusted text to the cells and rows of a terminal.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace stretto::cli {

enum class Ink : uint8_t { kPlain, kDim, kAccent };

// A character with its combining marks, or a line feed.
struct Cell {
  std::string text;
  int columns = 0;
  Ink ink = Ink::kPlain;
};

using Row = std::span<const Cell>;

bool is_utf8(std::string_view text);

// Replaces stray bytes, and every control character but line feed and tab, with a visible symbol.
std::string printable(std::string_view text);

// The same JSON, with the control characters that JSON allows in a string (DEL and C1) escaped too.
std::string printable_json(std::string_view json);

// Appends printable(text).
void append_cells(std::vector<Cell>& cells, std::string_view text, Ink ink);

// Breaks at line feeds, else at the last blank that fits, else anywhere. There is always a last row, which ends where
// `cells` does; appending cells changes no row before it.
std::vector<Row> wrap(std::span<const Cell> cells, int columns);

}  // namespace stretto::cli
