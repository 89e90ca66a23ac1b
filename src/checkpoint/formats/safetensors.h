// The safetensors format: a 64-bit length, a JSON header of that length, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "checkpoint/file.h"
#include "checkpoint/tensor.h"

namespace stretto {

// The tensors point into `file` and have no owner yet. `name` is for messages.
TensorMap parse_safetensors(std::span<const std::byte> file, std::string_view name);

struct TensorDeclaration {
  std::string name;
  DType type = DType::kU8;
  Shape shape;
};

// Writes a file whose tensors are declared first and then supplied piece by piece, in any order.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, std::vector<TensorDeclaration> tensors);

  void append(const std::string& tensor, std::span<const std::byte> bytes);
  void finish();  // Every tensor must be complete. Returns once the file is on disk.

 private:
  struct Unwritten {
    uint64_t begin;
    uint64_t end;
  };

  File file_;
  uint64_t data_offset_ = 0;
  std::map<std::string, Unwritten> unwritten_;
};

}  // namespace stretto
