#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/weight_view.h"
#include "checkpoint/config.h"

namespace stretto {

inline constexpr int kNvfp4GroupSize = 16;

// A folder's config.json. If the quantization settings are in a file of their own, as ModelOpt and AutoGPTQ once wrote
// them, they are added as its quantization_config.
Config load_model_config(const std::filesystem::path& folder);

struct AffineLayout {
  int bits = 0;
  int group_size = 0;
};

// How many weights share a scale.
struct ScaleTile {
  int rows = 0;
  int cols = 0;
};

// What config.json says about quantized weights. Tensors mostly describe themselves by their names, types and shapes,
// so this rules out what we cannot read, and settles the few things that they leave open.
class QuantizationConfig {
 public:
  // Throws, naming the method, if it is not supported.
  explicit QuantizationConfig(const Config& config);

  bool is_quantized() const;

  // For a module that has MLX's `scales`: the layout in the module's own entry, or else the one that its shapes give.
  AffineLayout mlx_layout(std::string_view module, AffineLayout from_shapes) const;

  ScaleTile fp8_tile() const { return fp8_tile_; }
  int group_size() const { return group_size_; }  // Of integer codes; 0 if it is not stated.
  bool zero_points_less_one() const { return zero_points_less_one_; }
  bool has_act_order() const { return act_order_; }

  // The format that a matrix is expected to load in, with no planes. It is for sizing a model whose files are absent.
  WeightView expected_view(const std::string& module, int rows, int cols) const;

 private:
  void read_compressed_tensors();
  void read_modelopt();
  void read_fp8();
  void read_gptq();
  void read_awq();
  void expect_integers(int bits, int group_size);

  Config scheme_;
  bool mlx_ = false;
  WeightFormat format_ = WeightFormat::kBf16;  // Of most matrices.
  ScaleTile fp8_tile_ = {128, 128};
  int group_size_ = 0;
  bool zero_points_less_one_ = true;  // As GPTQ's first format stores them.
  bool act_order_ = false;            // Whether a group's columns are scattered over the row.
};

}  // namespace stretto
