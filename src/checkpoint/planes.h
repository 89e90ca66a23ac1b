// For formats whose bytes must be rearranged before a back end can take them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "base/weight_view.h"

namespace stretto {

// Makes `view` keep `owner` alive, besides what it already holds.
void add_owner(WeightView& view, std::shared_ptr<const void> owner);

struct WritableRows {
  std::byte* data = nullptr;
  size_t stride = 0;

  template <class T>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(data + index * stride);
  }
};

// Points one of the view's planes at new, uninitialized memory, which the view owns. The size follows from the view's
// format, shape, group size and scale type.
WritableRows allocate_plane(WeightView& view, ByteRows WeightView::*plane);

// Calls `fill(first, end)` for ranges of the view's rows, on several threads if it is large. Every `first` is a
// multiple of 128. An exception is passed on once all threads have stopped.
void for_row_ranges(const WeightView& view, const std::function<void(int first, int end)>& fill);

// `type` is BF16, F16 or F32.
void store_float(FloatType type, float value, std::byte* array, size_t index);
WeightFormat plain_format(FloatType type);

}  // namespace stretto
