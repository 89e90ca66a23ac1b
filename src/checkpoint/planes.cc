#include "checkpoint/planes.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/dequantize.h"
#include "base/error.h"
#include "base/floats.h"
#include "base/rounding.h"
#include "checkpoint/parallel.h"

namespace stretto {
namespace {

constexpr int64_t kRowMultiple = 128;
constexpr int64_t kWeightsPerTask = 1 << 21;
constexpr size_t kLeastMappedBytes = 1 << 20;

// A plane lives only until a back end has copied it. Large ones are mapped, since malloc would keep their pages.
std::shared_ptr<std::byte[]> allocate(size_t bytes) {
  if (bytes < kLeastMappedBytes) return std::make_unique_for_overwrite<std::byte[]>(bytes);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) fail("out of memory: {} is needed to unpack a matrix", format_bytes(bytes));
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return {static_cast<std::byte*>(data), [bytes](std::byte* start) { munmap(start, bytes); }};
}

}  // namespace

void add_owner(WeightView& view, std::shared_ptr<const void> owner) {
  using Owners = std::pair<std::shared_ptr<const void>, std::shared_ptr<const void>>;
  view.owner = std::make_shared<const Owners>(std::move(view.owner), std::move(owner));
}

WritableRows allocate_plane(WeightView& view, ByteRows WeightView::*plane) {
  const size_t stride = plane == &WeightView::values
                            ? ceil_div<size_t>(static_cast<size_t>(view.cols) * value_bits(view.format), 8)
                            : ceil_div(view.cols, view.group_size) * float_bytes(view.scale_type);
  const std::shared_ptr<std::byte[]> memory = allocate(stride * view.rows);
  view.*plane = {memory.get(), stride};
  add_owner(view, memory);
  return {memory.get(), stride};
}

void for_row_ranges(const WeightView& view, const std::function<void(int first, int end)>& fill) {
  const int64_t step = round_up(kWeightsPerTask / view.cols + 1, kRowMultiple);
  run_in_parallel(static_cast<int>(ceil_div<int64_t>(view.rows, step)), [&](int task) {
    fill(static_cast<int>(task * step), static_cast<int>(std::min<int64_t>((task + 1) * step, view.rows)));
  });
}

void store_float(FloatType type, float value, std::byte* array, size_t index) {
  if (type == FloatType::kF32) {
    std::memcpy(array + index * sizeof(value), &value, sizeof(value));
  } else {
    const uint16_t bits = type == FloatType::kF16 ? to_f16(value) : to_bf16(value);
    std::memcpy(array + index * sizeof(bits), &bits, sizeof(bits));
  }
}

WeightFormat plain_format(FloatType type) {
  if (type == FloatType::kF32) return WeightFormat::kF32;
  return type == FloatType::kF16 ? WeightFormat::kF16 : WeightFormat::kBf16;
}

}  // namespace stretto
