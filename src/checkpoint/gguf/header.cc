#include "checkpoint/gguf/header.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/rounding.h"
#include "base/text_file.h"
#include "checkpoint/byte_reader.h"
#include "checkpoint/names.h"

namespace stretto::gguf {
namespace {

constexpr uint64_t kMaxKeys = 1 << 14;
constexpr uint64_t kMaxTensors = 1 << 16;
constexpr uint64_t kMaxListItems = 1 << 23;  // In all lists together. Each takes 16 bytes once it is read.
constexpr uint32_t kMaxDimensions = 4;
constexpr int kDefaultAlignment = 32;

// In the order of their numbers in the file.
enum class ValueType : uint32_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kList, kU64, kI64, kF64 };

// As Config reads Python's JSON: an infinity is the largest number, and NaN is no number.
Json from_float(double value) {
  constexpr double kLargest = std::numeric_limits<double>::max();
  return std::isnan(value) ? Json("NaN") : Json(std::clamp(value, -kLargest, kLargest));
}

class Parser {
 public:
  Parser(std::span<const std::byte> start, uint64_t file_bytes, const std::string& name)
      : start_(start),
        file_bytes_(file_bytes),
        name_(name),
        reader_(start.first(std::min(start.size(), kMaxHeaderBytes)), name) {}

  Header parse() && {
    refuse_lfs_pointer(as_text(start_), name_);
    if (as_text(reader_.take(4)) != "GGUF") fail("{} is not a GGUF file", name_);
    const auto version = reader_.read<uint32_t>();
    if (version != 0 && (version & 0xFFFF) == 0) fail("{} is big-endian, which is not supported", name_);
    if (version != 2 && version != 3) fail("{} is in version {} of GGUF; expected 2 or 3", name_, version);
    const uint64_t tensors = read_count(kMaxTensors, "tensors");
    read_metadata(read_count(kMaxKeys, "keys"));
    for (uint64_t i = 0; i < tensors; ++i) read_tensor();
    place_tensors();
    return std::move(header_);
  }

 private:
  uint64_t read_count(uint64_t limit, std::string_view what) {
    const auto count = reader_.read<uint64_t>();
    if (count > limit) fail("{} is damaged, or has more {} than are supported ({})", name_, what, count);
    return count;
  }

  std::string_view read_string() { return as_text(reader_.take(read_count(kMaxHeaderBytes, "bytes in a string"))); }

  Json read_value(ValueType type) {
    switch (type) {
      case ValueType::kU8: return reader_.read<uint8_t>();
      case ValueType::kI8: return reader_.read<int8_t>();
      case ValueType::kU16: return reader_.read<uint16_t>();
      case ValueType::kI16: return reader_.read<int16_t>();
      case ValueType::kU32: return reader_.read<uint32_t>();
      case ValueType::kI32: return reader_.read<int32_t>();
      case ValueType::kU64: return reader_.read<uint64_t>();
      case ValueType::kI64: return reader_.read<int64_t>();
      case ValueType::kF32: return from_float(reader_.read<float>());
      case ValueType::kF64: return from_float(reader_.read<double>());
      case ValueType::kBool: return reader_.read<uint8_t>() != 0;
      case ValueType::kString: return read_string();
      case ValueType::kList: fail("{} has a list of lists, which is not supported", name_);
    }
    fail("{} is damaged: it has a value of the unknown type {}", name_, static_cast<uint32_t>(type));
  }

  void read_metadata(uint64_t count) {
    Json::object_t values;
    values.reserve(count);
    std::set<std::string_view> keys;
    uint64_t items_left = kMaxListItems;
    for (uint64_t i = 0; i < count; ++i) {
      const std::string_view key = read_string();
      if (!keys.insert(key).second) fail("{} is damaged: it repeats the key {}", name_, printable(key));
      if (const auto type = reader_.read<ValueType>(); type != ValueType::kList) {
        values.emplace_back(key, read_value(type));
        continue;
      }
      const auto type = reader_.read<ValueType>();
      const uint64_t size = read_count(items_left, "items in lists");
      items_left -= size;
      if (type == ValueType::kString) {
        std::vector<std::string_view>& list = header_.string_lists[std::string(key)];
        while (list.size() < size) list.push_back(read_string());
      } else {
        Json::array_t list;
        while (list.size() < size) list.push_back(read_value(type));
        values.emplace_back(key, std::move(list));
      }
    }
    header_.metadata = {std::move(values), name_};
  }

  void read_tensor() {
    const std::string_view name = read_string();
    const std::string what = strformat("{}: tensor {}", name_, printable(name));
    const auto rank = reader_.read<uint32_t>();
    if (rank < 1 || rank > kMaxDimensions) fail("{} has {} dimensions; expected 1 to {}", what, rank, kMaxDimensions);
    TensorInfo tensor{.shape = Shape(rank)};
    for (uint32_t i = rank; i-- > 0;) {
      const int64_t size = tensor.shape[i] = reader_.read<int64_t>();
      if (size < 1 || size > std::numeric_limits<int>::max()) fail("{} has a dimension of {}", what, size);
    }
    const TensorType& type = tensor_type(reader_.read<uint32_t>(), what);
    const int64_t cols = tensor.shape.back();
    if (cols % type.block_weights != 0)
      fail("{} has {} columns, which are not whole blocks of {}", what, cols, type.name);
    const auto bytes = tensor_bytes(DType::kU8, with_last(tensor.shape, cols / type.block_weights * type.block_bytes));
    if (!bytes) fail("{} is too large", what);
    tensor.type = &type;
    tensor.bytes = *bytes;
    tensor.offset = reader_.read<uint64_t>();
    if (!header_.tensors.emplace(name, std::move(tensor)).second) fail("{} is listed twice", what);
  }

  // The file's offsets count from the first multiple of the alignment after the header. Tensors that shared bytes would
  // let a small file ask for any amount of memory.
  void place_tensors() {
    const uint64_t alignment = header_.metadata.size("general.alignment", kDefaultAlignment);
    if (!std::has_single_bit(alignment)) fail("{}: general.alignment is not a power of two", name_);
    const uint64_t data_start = round_up<uint64_t>(reader_.rest().data() - start_.data(), alignment);
    const uint64_t data_bytes = file_bytes_ - std::min(data_start, file_bytes_);
    std::vector<std::pair<uint64_t, uint64_t>> extents;
    for (auto& [name, tensor] : header_.tensors) {
      if (tensor.offset > data_bytes || tensor.bytes > data_bytes - tensor.offset) {
        fail("{} is truncated: tensor {} ends past the end of the file", name_, printable(name));
      }
      tensor.offset += data_start;
      if (start_.size() == file_bytes_) tensor.data = start_.data() + tensor.offset;
      extents.emplace_back(tensor.offset, tensor.offset + tensor.bytes);
    }
    std::ranges::sort(extents);
    const auto overlap = [](const auto& first, const auto& second) { return first.second > second.first; };
    if (std::ranges::adjacent_find(extents, overlap) != extents.end())
      fail("{} is damaged: its tensors overlap", name_);
  }

  std::span<const std::byte> start_;
  uint64_t file_bytes_;
  const std::string& name_;
  ByteReader reader_;
  Header header_;
};

}  // namespace

Header parse_header(std::span<const std::byte> start, uint64_t file_bytes, const std::string& name) {
  return Parser(start, file_bytes, name).parse();
}

}  // namespace stretto::gguf
