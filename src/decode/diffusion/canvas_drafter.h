// DiffusionGemma as its own drafter: one denoising step guesses a block, which its encoder then verifies.
#pragma once

#include <memory>

#include "decode/speculative/drafter.h"

namespace stretto {

std::unique_ptr<Drafter> make_canvas_drafter(const DrafterContext& context);

}  // namespace stretto
