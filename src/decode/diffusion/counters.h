#pragma once

#include <cstdint>

namespace stretto {

// What diffusion counts for a request's statistics.
struct DiffusionCounters {
  int64_t blocks = 0;  // Or canvases.
  int64_t denoise_passes = 0;
  int64_t commit_passes = 0;
  int64_t blend_passes = 0;
  int64_t forced_steps = 0;  // Those that accepted every masked row without asking the sampler.
  int64_t unmasked = 0;
  int64_t canvas_tokens = 0;
  int64_t layer_rows = 0;  // Over all denoising steps, as are the rows scored.
  int64_t head_rows = 0;
};

}  // namespace stretto
