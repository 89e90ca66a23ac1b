// From what a user types to files on disk.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace stretto {

namespace gguf {
class Model;
}

// Bytes done of a file's total. An exception thrown from it cancels the work and passes through to the caller.
using ProgressCallback = std::function<void(std::string_view file, uint64_t done, uint64_t total)>;

struct Checkpoint {
  std::filesystem::path folder;
  std::string name;           // "owner/repository", or the folder's or file's own name.
  uint64_t weight_bytes = 0;  // The size of the weight files, fetched or not.
  bool has_weights = false;   // Whether they are all on disk.

  // Set if the checkpoint is in GGUF; the other files in `folder` then mean nothing. Without weights, it has the
  // headers.
  std::shared_ptr<const gguf::Model> gguf;
};

struct FetchOptions {
  std::string revision;  // A branch, tag or commit of a Hub repository; empty means "main".
  bool weights = true;   // False fetches only the small files.
  ProgressCallback on_progress;
  bool adapter = false;                      // Whether the weights that are wanted are a LoRA's rather than a model's.
  std::vector<std::string> adapter_folders;  // Sub-folders whose LoRA is part of the model, if it has them.

  // Is given the small files before any weight is downloaded, and may throw to prevent that. Optional.
  std::function<void(const Checkpoint&)> before_weights;
};

// Takes a folder, a GGUF file, a Hub name or a Hub address, and downloads what the Hub cache lacks. After a folder or a
// name, ":Q4_K_M" chooses among GGUF files.
Checkpoint fetch_checkpoint(std::string_view location, const FetchOptions& options);

}  // namespace stretto
