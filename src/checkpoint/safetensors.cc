#include "checkpoint/safetensors.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/floats.h"
#include "base/json.h"
#include "checkpoint/file.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

std::optional<Shape> sizes_at(const Json& entry, std::string_view key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || list->size() > kMaxRank) return std::nullopt;
  Shape sizes;
  for (const Json& size : *list) {
    if (!size.is_number_unsigned() || size.get<uint64_t>() > std::numeric_limits<int64_t>::max()) return std::nullopt;
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

Tensor parse_entry(std::string_view tensor, const Json& entry, std::span<const std::byte> data, std::string_view name) {
  const auto dtype = entry.find("dtype");
  std::optional<Shape> shape = sizes_at(entry, "shape");
  const std::optional<Shape> offsets = sizes_at(entry, "data_offsets");
  if (dtype == entry.end() || !dtype->is_string() || !shape || !offsets || offsets->size() != 2) {
    fail("{} is damaged: tensor {} needs a dtype, a shape and two offsets", name, printable(tensor));
  }
  const auto& type_name = dtype->get_ref<const std::string&>();
  const std::optional<DType> type = dtype_named(type_name);
  if (!type) fail("{}: tensor {} has the unsupported type {}", name, printable(tensor), printable(type_name));
  const uint64_t begin = offsets->front();
  const uint64_t end = offsets->back();
  if (begin > end || tensor_bytes(*type, *shape) != end - begin) {
    fail("{} is damaged: the offsets of tensor {} do not fit its shape {}", name, printable(tensor),
         format_shape(*shape));
  }
  if (end > data.size()) {
    fail("{} is truncated: tensor {} ends {} past the end of the file", name, printable(tensor),
         format_bytes(end - data.size()));
  }
  return {*type, *std::move(shape), data.subspan(begin, end - begin)};
}

// Tensors that shared bytes would let a small file ask for any amount of memory.
void check_tiling(const TensorMap& tensors, std::span<const std::byte> data, std::string_view name) {
  std::vector<std::pair<const std::byte*, size_t>> extents;
  for (const auto& [_, tensor] : tensors) extents.emplace_back(tensor.bytes.data(), tensor.bytes.size());
  extents.emplace_back(data.data() + data.size(), 0);
  std::ranges::sort(extents);
  const std::byte* next = data.data();
  for (const auto& [start, size] : extents) {
    if (start != next) fail("{} is damaged: its tensors {}", name, start < next ? "overlap" : "leave bytes unused");
    next += size;
  }
}

}  // namespace

TensorMap parse_safetensors(std::span<const std::byte> file, std::string_view name) {
  if (file.size() <= kLengthBytes) fail("{} is truncated: it has only {} bytes", name, file.size());
  if (as_text(file)[kLengthBytes] != '{') fail("{} is not a safetensors file", name);
  const auto header_bytes = load_unaligned<uint64_t>(file.data());
  if (header_bytes > kMaxHeaderBytes) fail("{} has a header larger than {}", name, format_bytes(kMaxHeaderBytes));
  if (header_bytes > file.size() - kLengthBytes) fail("{} is truncated: it ends inside its header", name);

  const Json header =
      parse_json(as_text(file.subspan(kLengthBytes, header_bytes)), strformat("the header of {}", name));
  const std::span<const std::byte> data = file.subspan(kLengthBytes + header_bytes);
  TensorMap tensors;
  for (const auto& [key, entry] : header.get_ref<const Json::object_t&>()) {
    if (key != "__metadata__") tensors.emplace(key, parse_entry(key, entry, data, name));
  }
  check_tiling(tensors, data, name);
  return tensors;
}

}  // namespace stretto
