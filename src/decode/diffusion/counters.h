#pragma once

#include <cstdint>

namespace stretto {

// What diffusion counts for a request's statistics.
struct DiffusionCounters {
  int64_t blocks = 0;  // A canvas counts as a block.
  int64_t denoise_passes = 0;
  int64_t commit_passes = 0;
  int64_t blend_passes = 0;
  int64_t forced_steps = 0;  // Steps that filled every mask, whatever its confidence.
  int64_t unmasked = 0;
  int64_t edits = 0;       // Filled rows that a later pass rewrote.
  int64_t post_steps = 0;  // Passes over a block that had none of its first masks left.
  int64_t canvas_tokens = 0;
  int64_t layer_rows = 0;  // The rows that went through the layers, summed over the denoising steps.
  int64_t head_rows = 0;   // Those of them that were scored.
};

}  // namespace stretto
