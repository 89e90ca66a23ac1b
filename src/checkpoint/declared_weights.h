#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/config.h"
#include "checkpoint/weights.h"

namespace stretto {

// Stands in for weight files that are not there, in a dry run. It supplies whatever is asked for, without planes and in
// the format that `config` declares. It has the tensors that the folder's index of shards names, and else none.
std::unique_ptr<Weights> make_declared_weights(const std::filesystem::path& folder, const Config& config);

// For a dry run too: `source`, with the formats that quantizing it on read would give.
std::unique_ptr<Weights> declare_quantized(std::unique_ptr<Weights> source, WeightFormat format);

}  // namespace stretto
