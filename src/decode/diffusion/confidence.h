// How sure a denoiser is of a pick.
#pragma once

#include <cmath>

namespace stretto {

// The probability, on a grid. A winning logit is typically 16 to 32, where F32 values are 2^-19 apart. Finer
// differences are rounding, and must not decide the order of rows that are all but certain: as ties they are taken from
// the left, which reaches a stop token soonest.
inline float confidence_of(float logprob) { return std::exp(std::nearbyint(logprob * 0x1p19F) * 0x1p-19F); }

}  // namespace stretto
