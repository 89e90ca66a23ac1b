#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/error.h"
#include "base/floats.h"
#include "checkpoint/file.h"

namespace stretto {

// More bytes were needed than there are.
struct EndOfBytes : Error {
  using Error::Error;
};

// Reads little-endian fields in order, and throws rather than pass the end.
class ByteReader {
 public:
  ByteReader(std::span<const std::byte> bytes, std::string_view name) : rest_(bytes), name_(name) {}

  bool at_end() const { return rest_.empty(); }
  std::span<const std::byte> rest() const { return rest_; }

  std::span<const std::byte> take(uint64_t count) {
    if (count > rest_.size()) throw EndOfBytes(ErrorKind::kFailure, strformat("{} is truncated or damaged", name_));
    const std::span<const std::byte> taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }

  ByteReader& skip(uint64_t count) {
    take(count);
    return *this;
  }

  template <class T>
  T read() {
    return load_unaligned<T>(take(sizeof(T)).data());
  }

  // Without its newline.
  std::string_view line() {
    const std::string_view text = as_text(take(as_text(rest_).find('\n')));
    skip(1);
    return text;
  }

 private:
  std::span<const std::byte> rest_;
  std::string_view name_;
};

}  // namespace stretto
