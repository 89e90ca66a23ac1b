// The start of a GGUF file: typed metadata by key, then each tensor's name, shape, type and offset.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/gguf/blocks.h"
#include "checkpoint/tensor.h"

namespace stretto::gguf {

inline constexpr size_t kMaxHeaderBytes = size_t{128} << 20;

struct TensorInfo {
  const TensorType* type = nullptr;
  Shape shape;          // The slowest dimension first, which is the reverse of the file's order.
  uint64_t offset = 0;  // From the start of the file.
  uint64_t bytes = 0;
  const std::byte* data = nullptr;  // Null unless the whole file is at hand.
};

struct Header {
  // Numbers, strings and lists of numbers. Lists of strings are long, so they are left in the file.
  Config metadata;
  std::map<std::string, std::vector<std::string_view>, std::less<>> string_lists;
  std::map<std::string, TensorInfo, std::less<>> tensors;
};

// `start` is the beginning of a file of `file_bytes`, or all of it, and must outlive the result. Throws EndOfBytes if
// the header goes on beyond it. Every tensor is checked to lie inside the file, apart from the others.
Header parse_header(std::span<const std::byte> start, uint64_t file_bytes, const std::string& name);

}  // namespace stretto::gguf
