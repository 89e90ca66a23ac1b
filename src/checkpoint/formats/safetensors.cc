#include "checkpoint/formats/safetensors.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/floats.h"
#include "base/json.h"
#include "base/rounding.h"
#include "checkpoint/file.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr uint64_t kAlignment = 64;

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

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, std::vector<TensorDeclaration> tensors)
    : file_(path, File::Mode::kWrite) {
  const auto bytes = [](const TensorDeclaration& tensor) {
    return tensor_bytes(tensor.type, tensor.shape).value_or(0);
  };
  // The format allows no padding, so the tensors with the roundest sizes go first, which aligns them all.
  std::ranges::stable_sort(tensors, std::greater(), [&](const TensorDeclaration& tensor) {
    return std::countr_zero(bytes(tensor) | kAlignment);
  });
  Json::object_t entries;
  entries.reserve(tensors.size() + 1);
  entries.emplace_back("__metadata__", Json{{"format", "pt"}});
  uint64_t end = 0;
  for (const TensorDeclaration& tensor : tensors) {
    const uint64_t begin = std::exchange(end, end + bytes(tensor));
    if (!unwritten_.emplace(tensor.name, Unwritten{begin, end}).second) {
      fail("two tensors would be named {}", printable(tensor.name));
    }
    entries.emplace_back(
        tensor.name, Json{{"dtype", dtype_name(tensor.type)}, {"shape", tensor.shape}, {"data_offsets", {begin, end}}});
  }
  std::string header = std::string(kLengthBytes, '\0') + dump_json(std::move(entries));
  data_offset_ = round_up<size_t>(header.size(), kAlignment);
  header.resize(data_offset_, ' ');
  const uint64_t header_bytes = data_offset_ - kLengthBytes;
  std::memcpy(header.data(), &header_bytes, kLengthBytes);
  check_free_space(path.parent_path(), data_offset_ + end);
  file_.clear();
  file_.write_at(0, header);
}

void SafetensorsWriter::append(const std::string& tensor, std::span<const std::byte> bytes) {
  Unwritten& rest = unwritten_.at(tensor);
  STRETTO_CHECK(bytes.size() <= rest.end - rest.begin);
  file_.write_at(data_offset_ + rest.begin, as_text(bytes));
  rest.begin += bytes.size();
}

void SafetensorsWriter::finish() {
  for (const auto& [_, rest] : unwritten_) STRETTO_CHECK(rest.begin == rest.end);
  file_.sync();
}

}  // namespace stretto
