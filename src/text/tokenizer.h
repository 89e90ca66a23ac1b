#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "text/marked_text.h"

namespace stretto {

// A BPE tokenizer as tokenizer.json describes it. Safe to share between threads.
class Tokenizer {
 public:
  static Tokenizer load(const std::filesystem::path& tokenizer_json);
  static Tokenizer parse(std::string_view json_text);
  Tokenizer(Tokenizer&&) noexcept;
  ~Tokenizer();

  // `add_special_tokens` runs the post-processor, which typically prepends a BOS token. The text must be UTF-8.
  std::vector<Token> encode(std::string_view text, bool add_special_tokens) const;

  // Without the post-processor. A control token whose text touches an untrusted range is encoded as ordinary text.
  // Control tokens are the special ones and added markup such as <think>.
  std::vector<Token> encode(const MarkedText& text) const;

  // Bytes that are not UTF-8 become U+FFFD.
  std::string decode(std::span<const Token> tokens, bool skip_special_tokens) const;

  // The bytes that the token adds in the middle of a text, which may be part of a character. Empty for an unknown id.
  std::string_view bytes(Token token) const;
  // The same at the start of a text, where some tokenizers drop a space.
  std::string opening_bytes(Token token) const;
  std::optional<Token> find(std::string_view token_text) const;
  bool is_special(Token token) const;
  int size() const;  // One more than the largest id.

 private:
  struct Parts;
  explicit Tokenizer(std::unique_ptr<const Parts> parts);
  std::unique_ptr<const Parts> parts_;
};

}  // namespace stretto
