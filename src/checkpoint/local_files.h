// Describing a checkpoint whose files are on disk, in a user's folder or in the Hub's cache.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/formats/tensor_files.h"

namespace stretto {

// Sets `weight_bytes` and `has_weights` from those of the weight files that are in the checkpoint's folder.
void count_weights(Checkpoint& checkpoint, const FileNames& weight_files);

// `parts` are relative to `folder`.
Checkpoint open_gguf(const std::filesystem::path& folder, const std::vector<std::string>& parts, std::string name);

}  // namespace stretto
