// Which files of a checkpoint hold its weights, and the tensors in them.
#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/file.h"
#include "checkpoint/tensor.h"

namespace stretto {

using FileNames = std::set<std::string, std::less<>>;

// The files directly in a folder.
FileNames list_files(const std::filesystem::path& folder);

// Picks the weight files, given the names that a checkpoint has and the folder where its index lies, if it has one.
// A shard that the index calls for is returned even if it is missing.
FileNames choose_weight_files(const FileNames& names, const std::filesystem::path& folder);

// The file of a LoRA, as PEFT or MLX names it, if there is one. It is never among a model's weight files.
FileNames choose_adapter_files(const FileNames& names);

struct TensorFiles {
  static TensorFiles open(const std::filesystem::path& folder_or_file);

  void release_pages() const;

  TensorMap tensors;
  std::vector<std::shared_ptr<const MappedFile>> files;
};

}  // namespace stretto
