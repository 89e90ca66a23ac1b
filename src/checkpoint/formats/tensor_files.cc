#include "checkpoint/formats/tensor_files.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/text_file.h"
#include "checkpoint/config.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/formats/torch/archive.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

namespace fs = std::filesystem;

FileNames shards_in_index(const fs::path& index) {
  const Config weight_map = Config::load(index).child("weight_map");
  FileNames shards;
  for (const Json& shard : weight_map.json()) {
    if (!shard.is_string() || !stays_inside(shard.get_ref<const std::string&>())) {
      fail("{} names the shard {}, which is not a file inside its folder", weight_map.name(),
           printable(dump_json(shard)));
    }
    shards.insert(shard.get_ref<const std::string&>());
  }
  if (shards.empty()) fail("{} names no shards", weight_map.name());
  return shards;
}

// `single` itself, or else the shards in its index.
FileNames single_or_sharded(const std::string& single, const FileNames& names, const fs::path& folder) {
  if (names.contains(single)) return {single};
  const std::string index = single + ".index.json";
  return names.contains(index) ? shards_in_index(folder / index) : FileNames{};
}

// MLX also keeps the adapters of earlier steps, as 0000100_adapters.safetensors.
bool is_adapter_file(std::string_view name) {
  return name.starts_with("adapter_model") || name.ends_with("adapters.safetensors");
}

void add_file(TensorFiles& all, const fs::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  const std::string name = path.string();
  refuse_lfs_pointer(as_text(file->bytes()), name);
  if (as_text(file->bytes()).starts_with("GGUF")) fail("{} is a GGUF file; give its path as the model", name);
  const auto parse = path.extension() == ".bin" ? parse_torch_archive : parse_safetensors;
  TensorMap tensors = parse(file->bytes(), name);
  for (auto& [_, tensor] : tensors) {
    if (!tensor.owner) tensor.owner = file;
  }
  all.tensors.merge(tensors);
  if (!tensors.empty()) fail("{} repeats tensor {} from another file", name, printable(tensors.begin()->first));
  all.files.push_back(file);
}

}  // namespace

FileNames list_files(const fs::path& folder) {
  std::error_code error;
  FileNames names;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (!is_folder(entry->path())) names.insert(entry->path().filename());
  }
  check_io(error, "read", folder);
  return names;
}

FileNames choose_weight_files(const FileNames& names, const fs::path& folder) {
  FileNames usual = single_or_sharded("model.safetensors", names, folder);
  if (std::ranges::any_of(usual, [&](const std::string& shard) { return names.contains(shard); })) return usual;
  // Some converters write no index, or copy their source's although they cut the shards anew.
  FileNames others;
  for (const std::string& name : names) {
    const bool visible = !name.starts_with('.') && name.find('/') == std::string::npos;
    if (visible && name.ends_with(".safetensors") && !is_adapter_file(name)) others.insert(name);
  }
  if (!others.empty()) return others;
  FileNames pickled = single_or_sharded("pytorch_model.bin", names, folder);
  return pickled.empty() ? usual : pickled;
}

FileNames choose_adapter_files(const FileNames& names) {
  for (const char* name : {"adapter_model.safetensors", "adapters.safetensors", "adapter_model.bin"}) {
    if (names.contains(name)) return {name};
  }
  return {};
}

TensorFiles TensorFiles::open(const fs::path& folder_or_file) {
  TensorFiles all;
  if (!is_folder(folder_or_file)) {
    add_file(all, folder_or_file);
    return all;
  }
  const fs::path& folder = folder_or_file;
  const FileNames names = list_files(folder);
  const FileNames chosen = choose_weight_files(names, folder);
  if (chosen.empty()) fail("{} has no weights: no .safetensors file and no pytorch_model.bin", folder.string());
  for (const std::string& name : chosen) {
    if (!is_file(folder / name)) fail("the weight file {} is missing from {}", printable(name), folder.string());
    add_file(all, folder / name);
  }
  return all;
}

void TensorFiles::release_pages() const {
  for (const auto& file : files) file->release_pages();
}

}  // namespace stretto
