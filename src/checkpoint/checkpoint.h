// From what a user types to a folder on disk.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace stretto {

// Bytes done of a file's total. An exception thrown from it cancels the work and passes through to the caller.
using ProgressCallback = std::function<void(std::string_view file, uint64_t done, uint64_t total)>;

struct FetchOptions {
  std::string revision;  // A branch, tag or commit of a Hub repository; empty means "main".
  bool weights = true;   // False fetches only the small files.
  ProgressCallback on_progress;
};

struct Checkpoint {
  std::filesystem::path folder;
  std::string name;           // "owner/repository", or the folder's own name.
  uint64_t weight_bytes = 0;  // The size of the weight files, fetched or not.
};

// Takes a folder, a Hub name or a Hub URL, and downloads what the Hub cache lacks.
Checkpoint fetch_checkpoint(std::string_view folder_or_hub_name, const FetchOptions& options);

}  // namespace stretto
