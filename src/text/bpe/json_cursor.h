#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace stretto::bpe {

// Steps through JSON without building a document. A vocabulary and its merges run to tens of megabytes, and reading
// them is a large share of start-up. Throws on bad syntax.
class JsonCursor {
 public:
  explicit JsonCursor(std::string_view text) : text_(text) {}

  // `visit(key)` must consume the value. The key is valid until the next string is read.
  template <class Visit>
  void read_object(const Visit& visit) {
    read_sequence('{', '}', [&] {
      const std::string_view key = read_string();
      expect(':');
      visit(key);
    });
  }

  // `visit()` must consume an element.
  template <class Visit>
  void read_array(const Visit& visit) {
    read_sequence('[', ']', visit);
  }

  // Valid until the next string is read.
  std::string_view read_string();

  // A whole number from 0 to `limit` - 1.
  int read_index(int limit);

  // Returns the text of the next value, checking only where it ends.
  std::string_view skip_value();

  bool accept(char symbol);
  void expect(char symbol);
  void expect_end();

 private:
  template <class Visit>
  void read_sequence(char open, char close, const Visit& visit) {
    expect(open);
    if (accept(close)) return;
    do {
      visit();
    } while (accept(','));
    expect(close);
  }

  char peek();  // The next byte that is not white space; 0 at the end.
  char32_t read_escape();
  char32_t read_hex();
  [[noreturn]] void fail_expecting(std::string_view what) const;

  std::string_view text_;
  size_t at_ = 0;
  std::string unescaped_;
};

}  // namespace stretto::bpe
