// Quantizing a checkpoint, to kFp8, kAffine8 or kAffine4. Routers, the vision tower, matrices whose width does not
// fit the format, and for FP8 the embedding table, stay as they are. A source that is already quantized is refused.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "checkpoint/checkpoint.h"
#include "checkpoint/weights.h"

namespace stretto {

// Quantizes each matrix as it is asked for, so that memory stays near the quantized size.
std::unique_ptr<Weights> quantize_on_read(std::unique_ptr<Weights> source, WeightFormat format);

// What calibration made of one module. The rows that `rounded` lacks are rounded to the nearest level.
struct CalibratedModule {
  WeightFormat format = WeightFormat::kAffine4;
  std::map<int, WeightView> rounded;  // Ranges of rows, by their first.
};
using CalibratedModules = std::map<std::string, CalibratedModule, std::less<>>;

// Writes the same values to a new folder, in MLX's layout or, for FP8, in that of compressed-tensors. The folder
// appears complete or not at all. `on_progress` may be empty.
void write_quantized(const std::filesystem::path& source, const std::filesystem::path& target, WeightFormat format,
                     const ProgressCallback& on_progress);

// The same in int4, except for the modules that `calibrate` returns. It is called only once the source and the target
// have been checked, since it takes minutes.
void write_calibrated(const std::filesystem::path& source, const std::filesystem::path& target,
                      const std::function<CalibratedModules()>& calibrate, const ProgressCallback& on_progress);

}  // namespace stretto
