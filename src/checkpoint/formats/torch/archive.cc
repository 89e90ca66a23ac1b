#include "checkpoint/formats/torch/archive.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "checkpoint/file.h"
#include "checkpoint/formats/torch/pickle.h"
#include "checkpoint/formats/torch/zip.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

using Kind = PickleValue::Kind;

constexpr size_t kMaxNameBytes = 1024;

// Tensors may share a storage, as tied weights do, but a small file may not describe a huge model that way.
constexpr uint64_t kMaxTensorBytesPerFileByte = 8;

struct TorchType {
  std::string_view name;
  DType type;
};

// The older types are named by a storage class, and the newer by a dtype.
constexpr auto kTorchTypes = std::to_array<TorchType>({{"BFloat16Storage", DType::kBf16},
                                                       {"HalfStorage", DType::kF16},
                                                       {"FloatStorage", DType::kF32},
                                                       {"DoubleStorage", DType::kF64},
                                                       {"LongStorage", DType::kI64},
                                                       {"IntStorage", DType::kI32},
                                                       {"ShortStorage", DType::kI16},
                                                       {"CharStorage", DType::kI8},
                                                       {"ByteStorage", DType::kU8},
                                                       {"BoolStorage", DType::kBool},
                                                       {"float8_e4m3fn", DType::kE4m3},
                                                       {"uint32", DType::kU32}});

bool is_contiguous(const Shape& shape, const Shape& strides) {
  int64_t expected = 1;
  for (size_t axis = shape.size(); axis-- > 0; expected *= shape[axis]) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
  }
  return true;
}

std::vector<std::byte> gather(const std::byte* first, size_t bytes, size_t element_bytes, const Shape& shape,
                              const Shape& strides) {
  std::vector<std::byte> packed(bytes);
  for (size_t index = 0; index < bytes / element_bytes; ++index) {
    size_t source = 0;
    for (size_t axis = shape.size(), rest = index; axis-- > 0; rest /= shape[axis]) {
      source += rest % shape[axis] * strides[axis];
    }
    std::memcpy(&packed[index * element_bytes], first + source * element_bytes, element_bytes);
  }
  return packed;
}

class ArchiveReader {
 public:
  ArchiveReader(std::span<const std::byte> file, std::string_view name)
      : name_(name), entries_(parse_zip(file, name)), bytes_allowed_(file.size() * kMaxTensorBytesPerFileByte) {
    require(!entries_.empty());
    const std::string_view first = entries_.begin()->first;
    root_ = first.substr(0, first.find('/') + 1);
    require(root_.size() <= kMaxNameBytes);
    const auto order = entries_.find(root_ + "byteorder");
    if (order != entries_.end() && as_text(order->second) != "little") fail("{} is not little-endian", name);
  }

  TensorMap read() {
    const Pickle pickle = parse_pickle(entry("data.pkl"), name_);
    if (pickle.root->kind != Kind::kDict) refuse(*pickle.root);
    TensorMap tensors;
    const std::vector<const PickleValue*>& items = pickle.root->items;
    for (size_t i = 0; i < items.size(); i += 2) {
      require(tensors.emplace(text_of(*items[i]), read_tensor(*items[i + 1])).second);
    }
    return tensors;
  }

 private:
  void require(bool condition) const {
    if (!condition) fail("{} is not a well-formed PyTorch state dict", name_);
  }

  [[noreturn]] void refuse(const PickleValue& value) const {
    const PickleValue& named = value.kind == Kind::kCall ? *value.items[0] : value;
    if (named.kind != Kind::kGlobal) fail("{} holds more than a dictionary of tensors", name_);
    fail("{} asks for {}.{}, but only plain tensors are read", name_, printable(named.module), printable(named.text));
  }

  std::span<const std::byte> entry(const std::string& path) const {
    const auto found = entries_.find(root_ + path);
    if (found == entries_.end()) fail("{} has no entry {}", name_, printable(path));
    return found->second;
  }

  const PickleValue& item(const PickleValue& sequence, size_t index) const {
    require(sequence.kind == Kind::kSequence && index < sequence.items.size());
    return *sequence.items[index];
  }

  std::string text_of(const PickleValue& value) const {
    require(value.kind == Kind::kString && value.text.size() <= kMaxNameBytes);
    return std::string(value.text);
  }

  int64_t count_of(const PickleValue& value) const {
    require(value.kind == Kind::kInteger && value.integer >= 0);
    return value.integer;
  }

  Shape shape_of(const PickleValue& value) const {
    require(value.kind == Kind::kSequence && value.items.size() <= kMaxRank);
    Shape shape;
    for (const PickleValue* size : value.items) shape.push_back(count_of(*size));
    return shape;
  }

  DType type_of(const PickleValue& value) const {
    const auto* found = std::ranges::find(kTorchTypes, value.text, &TorchType::name);
    if (value.module != "torch" || found == kTorchTypes.end()) refuse(value);
    return found->type;
  }

  static const PickleValue* arguments_if(const PickleValue& value, std::string_view function) {
    const bool matches =
        value.kind == Kind::kCall && value.items[0]->module == "torch._utils" && value.items[0]->text == function;
    return matches ? value.items[1] : nullptr;
  }

  Tensor read_tensor(const PickleValue& value) {
    const PickleValue* parameter = arguments_if(value, "_rebuild_parameter");
    const PickleValue& call = parameter ? item(*parameter, 0) : value;
    const PickleValue* with_dtype = arguments_if(call, "_rebuild_tensor_v3");
    const PickleValue* arguments = with_dtype ? with_dtype : arguments_if(call, "_rebuild_tensor_v2");
    if (arguments == nullptr) refuse(call);

    // (storage, offset, shape, strides, requires_grad, hooks[, dtype]), and the storage is ("storage", class, key,
    // ...).
    require(item(*arguments, 0).kind == Kind::kStored);
    const PickleValue& storage = *item(*arguments, 0).items[0];
    const DType type = type_of(with_dtype ? item(*arguments, 6) : item(storage, 1));
    return slice(entry("data/" + text_of(item(storage, 2))), type, count_of(item(*arguments, 1)),
                 shape_of(item(*arguments, 2)), shape_of(item(*arguments, 3)));
  }

  // `offset` and `strides` count elements.
  Tensor slice(std::span<const std::byte> storage, DType type, int64_t offset, const Shape& shape,
               const Shape& strides) {
    const uint64_t bytes = tensor_bytes(type, shape).value_or(UINT64_MAX);
    require(strides.size() == shape.size() && bytes <= bytes_allowed_);
    if (bytes == 0) return {type, shape};
    bytes_allowed_ -= bytes;
    int64_t last = offset;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      int64_t reach = 0;
      require(!__builtin_mul_overflow(shape[axis] - 1, strides[axis], &reach) &&
              !__builtin_add_overflow(last, reach, &last));
    }
    const size_t element_bytes = dtype_bytes(type);
    require(static_cast<uint64_t>(last) < storage.size() / element_bytes);
    const std::byte* first = storage.data() + offset * element_bytes;
    if (is_contiguous(shape, strides)) return {type, shape, {first, bytes}};
    const auto packed =
        std::make_shared<const std::vector<std::byte>>(gather(first, bytes, element_bytes, shape, strides));
    return {type, shape, *packed, packed};
  }

  std::string_view name_;
  ZipEntries entries_;
  std::string root_;  // The folder that all entries lie in.
  uint64_t bytes_allowed_;
};

}  // namespace

TensorMap parse_torch_archive(std::span<const std::byte> file, std::string_view name) {
  if (as_text(file).starts_with('\x80')) {
    fail("{} is in the format of PyTorch before 1.6, which is not supported; save it as safetensors", name);
  }
  if (!as_text(file).starts_with("PK")) fail("{} is not a PyTorch file", name);
  return ArchiveReader(file, name).read();
}

}  // namespace stretto
