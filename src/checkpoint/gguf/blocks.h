// GGUF's tensor types. A quantized one cuts a row into blocks of 32 or 256 weights, each with its scales beside it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

#include "base/weight_view.h"

namespace stretto::gguf {

// A block as affine groups: w = scale * code + bias.
struct UnpackedBlock {
  uint8_t codes[256];
  float scales[16];
  float biases[16];
};

struct TensorType {
  uint32_t id = 0;
  std::string_view name;
  int block_weights = 1;
  int block_bytes = 0;
  WeightFormat format = WeightFormat::kF32;  // What a matrix of it is loaded as.
  int group_size = 0;
  void (*unpack)(const uint8_t* block, UnpackedBlock& out) = nullptr;  // Null for a type that is not quantized.
  int code_bits = 0;
  bool symmetric = false;  // Whether every bias is the same multiple of its scale.
  bool integer = false;
};

// Throws, naming the type, unless we read it. `what` names the tensor and its file.
const TensorType& tensor_type(uint32_t id, std::string_view what);

// The shape and format that a matrix of this type is loaded with, without planes.
WeightView describe_matrix(const TensorType& type, int rows, int cols);

// Gives such a view planes of its own. `source_row` tells where each of its rows starts in the file.
//
// Scales and biases become F16. That is exact for the types with blocks of 32. A K-quant's are products of an F16 and a
// small integer, and are rounded by up to 2^-11 of their value; F32 would add a fifth to the memory of Q4_K.
void unpack_matrix(const TensorType& type, const std::function<const std::byte*(int row)>& source_row,
                   WeightView& view);

}  // namespace stretto::gguf
