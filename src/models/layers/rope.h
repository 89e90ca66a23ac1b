// Rotary position embeddings, with the scalings that configs name.
#pragma once

#include <vector>

#include "checkpoint/config.h"
#include "runtime/loader.h"
#include "runtime/pass.h"

namespace stretto {

struct RopeSettings {
  std::vector<float> frequencies;  // One per rotated pair.
  int span = 0;                    // Pair j is (j, j + span / 2).
  float magnitude = 1;

  // Llama 4's query scale, 1 + beta * ln(1 + floor(position / period)), where both are set.
  float query_scale_beta = 0;
  int query_scale_period = 0;

  // For Qwen's multimodal RoPE: how many pairs turn by time, by row and by column. They take turns, in that order.
  std::vector<int> sections;
};

// `rope_parameters`, or the older `rope_scaling`; empty for neither.
Config rope_parameters(const Config& config);

// The tokens that the model can attend over: `max_position_embeddings`, or as many more as YaRN stretches it to.
int read_context_length(const Config& config, int fallback);

// `config` supplies what `parameters` lacks, as old files keep `rope_theta` at the top.
double read_rope_theta(const Config& config, const Config& parameters, double fallback);
RopeSettings read_rope(const Config& config, const Config& parameters, int head_size, double default_theta,
                       double default_share = 1);

class Rope {
 public:
  Rope() = default;
  Rope(Loader& loader, RopeSettings settings);

  Rotation rotation(Pass& pass, RowRange range) const;
  DeviceSpan<const float> query_scales(Pass& pass, RowRange range) const;  // Empty if all are 1.

 private:
  Rows multimodal_angles(Pass& pass, RowRange range) const;

  RopeSettings settings_;
  DeviceFloats frequencies_;
  DeviceFloats axis_masks_;  // [3, 2 * pairs]: 1 for the (cos, sin) of the pairs that turn by each axis, else 0.
};

}  // namespace stretto
