// Block diffusion, for LLaDA2 and SDAR, which have no causal mode. Positions fall into blocks counted from the start of
// the prompt, and in every pass a row sees its own block and all before it.
#pragma once

#include "decode/method.h"

namespace stretto {

extern const Method kBlockDiffusion;

}  // namespace stretto
