#include "checkpoint/local_files.h"

#include <utility>

#include "checkpoint/gguf/model.h"

namespace stretto {

void count_weights(Checkpoint& checkpoint, const FileNames& weight_files) {
  checkpoint.weight_bytes = 0;
  checkpoint.has_weights = !weight_files.empty();
  for (const std::string& name : weight_files) {
    const std::optional<uint64_t> size = size_of(checkpoint.folder / name);
    checkpoint.weight_bytes += size.value_or(0);
    checkpoint.has_weights &= size.has_value();
  }
}

Checkpoint open_gguf(const std::filesystem::path& folder, const std::vector<std::string>& parts, std::string name) {
  std::vector<std::filesystem::path> paths;
  paths.reserve(parts.size());
  for (const std::string& part : parts) paths.push_back(folder / part);
  Checkpoint checkpoint{.folder = folder, .name = std::move(name), .gguf = std::make_shared<const gguf::Model>(paths)};
  count_weights(checkpoint, {parts.begin(), parts.end()});
  return checkpoint;
}

}  // namespace stretto
