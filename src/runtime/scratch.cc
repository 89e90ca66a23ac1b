#include "runtime/scratch.h"

#include <algorithm>
#include <bit>

#include "base/rounding.h"

namespace stretto {
namespace {

constexpr size_t kMinChunkBytes = size_t{16} << 20;

}  // namespace

Rows Scratch::take(int count, int width, Element element) {
  const size_t stride = round_up<size_t>(width, 8);
  const size_t bytes = round_up<size_t>(count * stride * element_bytes(element), 256);
  while (top_.chunk < chunks_.size() && top_.offset + bytes > chunks_[top_.chunk].bytes) top_ = {top_.chunk + 1, 0};
  if (top_.chunk == chunks_.size()) {
    const size_t chunk_bytes = std::max(kMinChunkBytes, std::bit_ceil(bytes));
    chunks_.push_back({backend_.allocate(chunk_bytes), chunk_bytes});
  }
  std::byte* data = chunks_[top_.chunk].memory.get() + top_.offset;
  top_.offset += bytes;
  return {data, count, width, static_cast<int>(stride), element};
}

}  // namespace stretto
