#include "checkpoint/gguf/model.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "checkpoint/names.h"

namespace stretto::gguf {

Model::Model(std::span<const std::filesystem::path> parts) {
  for (const std::filesystem::path& path : parts) {
    if (!is_file(path)) fail("the weight file {} is missing", path.string());
    const std::span<const std::byte> bytes = files_.emplace_back(std::make_unique<MappedFile>(path))->bytes();
    add_part(parse_header(bytes, bytes.size(), path.filename()), static_cast<int>(files_.size()) - 1,
             static_cast<int>(parts.size()));
  }
}

Model::Model(std::vector<FileStart> parts) : starts_(std::move(parts)) {
  const auto count = static_cast<int>(starts_.size());
  for (int i = 0; i < count; ++i) {
    add_part(parse_header(std::as_bytes(std::span(starts_[i].bytes)), starts_[i].file_bytes, starts_[i].name), i,
             count);
  }
}

void Model::add_part(Header part, int index, int count) {
  const Config metadata = part.metadata;
  const int own_index = metadata.get<int>("split.no", 0);
  const int own_count = std::max(metadata.get<int>("split.count", 1), 1);
  if (own_index != index || own_count != count) {
    fail("{} is part {} of {} of a split file, so its name must end in -{:05}-of-{:05}.gguf", metadata.name(),
         own_index + int64_t{1}, own_count, own_index + int64_t{1}, own_count);
  }
  if (index == 0) {
    header_ = std::move(part);
    return;
  }
  header_.tensors.merge(part.tensors);
  if (!part.tensors.empty()) {
    fail("{} repeats tensor {} from another part", metadata.name(), printable(part.tensors.begin()->first));
  }
}

bool Model::is_quantized() const {
  return std::ranges::any_of(header_.tensors, [](const auto& entry) { return entry.second.type->unpack != nullptr; });
}

uint64_t Model::redundant_bytes() const {
  uint64_t bytes = 0;
  for (const auto& [_, tensor] : header_.tensors) {
    const TensorType& type = *tensor.type;
    const uint64_t weights = tensor.bytes / type.block_bytes * type.block_weights;
    if (type.code_bits == 5 || type.code_bits == 6) bytes += weights / 4;
    if (type.symmetric) bytes += weights / type.group_size * sizeof(uint16_t);
  }
  return bytes;
}

void Model::release_pages() const {
  for (const auto& file : files_) file->release_pages();
}

}  // namespace stretto::gguf
