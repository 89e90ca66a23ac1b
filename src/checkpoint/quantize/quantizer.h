// The choices that quantizing on read and quantizing to a folder share, so that both give the same bits.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/weight_view.h"
#include "checkpoint/quantize/grid.h"

namespace stretto {

// Throws unless we can quantize to this format.
void check_quantize_target(WeightFormat format);

[[noreturn]] void refuse_requantizing(std::string_view module, std::string_view format);

bool is_embedding_table(std::string_view module);
bool should_quantize(std::string_view module, int cols, WeightFormat format);

// A quantized matrix that is being filled. Its planes are dense, with BF16 scales and biases, and its view owns them.
class QuantizedPlanes {
 public:
  QuantizedPlanes(WeightFormat format, int rows, int cols);

  uint8_t* codes(int64_t row) { return codes_ + row * view_.values.stride; }
  uint16_t* scales(int64_t row) { return scales_ + row * groups_; }
  uint16_t* biases(int64_t row) { return biases_ + row * groups_; }
  const WeightView& view() const { return view_; }

 private:
  WeightView view_;
  size_t groups_;
  uint8_t* codes_;
  uint16_t* scales_;
  uint16_t* biases_;
};

// Throws, naming `module`, if the row holds numbers that no scale can bring into range.
void read_row_to_quantize(const WeightView& source, int64_t row, std::string_view module, std::span<float> out);

// Rounds to the nearest level, on all cores. Each row's result depends on that row alone. `module` is for messages.
WeightView quantize_matrix(const WeightView& source, WeightFormat format, std::string_view module);

}  // namespace stretto
