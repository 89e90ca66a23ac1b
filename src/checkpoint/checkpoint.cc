#include "checkpoint/checkpoint.h"

#include "base/error.h"
#include "checkpoint/tensor_files.h"

namespace stretto {

Checkpoint fetch_checkpoint(std::string_view folder_or_hub_name, const FetchOptions& /*options*/) {
  const std::filesystem::path path = expand_home(folder_or_hub_name);
  if (!is_folder(path)) fail("there is no folder {}", path.string());
  const std::filesystem::path folder = (std::filesystem::absolute(path) / "").lexically_normal().parent_path();
  return {folder, folder.filename(), weight_bytes_in(folder)};
}

}  // namespace stretto
