// Quantizing a checkpoint, to kFp8, kAffine8 or kAffine4. Routers, the vision tower, matrices whose width does not
// fit the format, and for FP8 the embedding table, stay as they are. A source that is already quantized is refused.
#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/checkpoint.h"
#include "checkpoint/weights.h"

namespace stretto {

// Quantizes each matrix as it is asked for, so that memory stays near the quantized size.
std::unique_ptr<Weights> quantize_on_read(std::unique_ptr<Weights> source, WeightFormat format);

// Writes the same values to a new folder, in MLX's layout or, for FP8, in that of compressed-tensors. The folder
// appears complete or not at all. `on_progress` may be empty.
void write_quantized(const std::filesystem::path& source, const std::filesystem::path& target, WeightFormat format,
                     const ProgressCallback& on_progress);

}  // namespace stretto
