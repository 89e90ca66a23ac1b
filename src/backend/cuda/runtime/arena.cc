#include "backend/cuda/runtime/arena.h"

#include <algorithm>
#include <utility>

#include "backend/cuda/runtime/device.h"

namespace stretto::cuda {
namespace {

constexpr size_t kAlignment = 256;

}  // namespace

Arena::Arena(size_t capacity, bool mirrored) : mirrored_(mirrored) { grow(capacity); }

Arena::Block Arena::take(size_t bytes) {
  const size_t end = top_ + round_up(bytes, kAlignment);
  if (end > capacity_) grow(std::max(end, capacity_ + capacity_ / 2));
  const Chunk& chunk = chunks_.back();
  const size_t offset = std::exchange(top_, end);
  return {chunk.device.get() + offset, mirrored_ ? chunk.host.get() + offset : nullptr};
}

void Arena::upload(cudaStream_t stream) {
  for (size_t i = 0; i < chunks_.size(); ++i) {
    const Chunk& chunk = chunks_[i];
    const size_t end = i + 1 < chunks_.size() ? chunks_[i + 1].first : top_;
    if (end <= uploaded_) continue;
    check(cudaMemcpyAsync(chunk.device.get() + uploaded_, chunk.host.get() + uploaded_, end - uploaded_,
                          cudaMemcpyHostToDevice, stream),
          "copy a pass's inputs");
    uploaded_ = end;
  }
}

void Arena::reset() noexcept {
  chunks_.erase(chunks_.begin(), chunks_.end() - 1);
  chunks_.front().first = 0;
  top_ = uploaded_ = 0;
}

void Arena::grow(size_t capacity) {
  chunks_.push_back({allocate_device(capacity), mirrored_ ? allocate_pinned(capacity) : nullptr, top_});
  capacity_ = capacity;
}

}  // namespace stretto::cuda
