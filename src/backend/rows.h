// Views of device memory. Only a back end reads through their pointers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stretto {

enum class Element : uint8_t { kF32, kBf16 };

constexpr size_t element_bytes(Element element) { return element == Element::kF32 ? 4 : 2; }

// Activations, [count, width]. `stride` is in elements; a stride of 0 repeats one row. A default Rows means "absent".
struct Rows {
  std::byte* data = nullptr;
  int count = 0;
  int width = 0;
  int stride = 0;
  Element element = Element::kF32;

  explicit operator bool() const { return data != nullptr; }

  Rows slice(int first, int rows) const {
    return {data + static_cast<size_t>(first) * stride * element_bytes(element), rows, width, stride, element};
  }
  Rows columns(int first, int columns) const {
    return {data + first * element_bytes(element), count, columns, stride, element};
  }
  Rows repeated(int rows) const { return {data, rows, width, 0, element}; }
};

template <class T>
struct DeviceSpan {
  T* data = nullptr;
  int size = 0;

  DeviceSpan slice(int first, int count) const { return {data + first, count}; }
};

}  // namespace stretto
