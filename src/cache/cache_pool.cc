#include "cache/cache_pool.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace stretto {
namespace {

// Large enough that the device is seldom asked, small enough that a slab of each size wastes little.
constexpr size_t kSlabBytes = size_t{32} << 20;
constexpr size_t kMinSlabsInLimit = 64;

// A busy GPU fills several such slabs in a pass, and idles while each is made. So once a size of buffer has more of
// them than any request's sliding windows take, its slabs grow with it. Near the limit they are small again, since the
// last one may stay nearly empty.
constexpr size_t kSmallSlabs = 128;
constexpr size_t kGrowthDivisor = 32;

}  // namespace

size_t CachePool::slack_bytes(size_t limit_bytes) { return std::min(kSlabBytes, limit_bytes / kMinSlabsInLimit); }

PoolBuffer CachePool::acquire(size_t bytes) {
  std::list<Slab>& slabs = slabs_[bytes];
  // The oldest slab with room, so that the newer ones can drain.
  const auto found = std::ranges::find_if(slabs, [](const Slab& slab) { return !slab.free.empty(); });
  Slab& slab = found != slabs.end() ? *found : add_slab(bytes);
  std::byte* buffer = slab.free.back();
  slab.free.pop_back();
  used_bytes_ += bytes;
  return {buffer, [this, &slab, bytes](std::byte* released) {
            slab.free.push_back(released);
            used_bytes_ -= bytes;
          }};
}

CachePool::Slab& CachePool::add_slab(size_t buffer_bytes) {
  size_t buffers = std::max<size_t>(1, slack_bytes(limit_bytes_) / buffer_bytes);
  if (slabs_[buffer_bytes].size() >= kSmallSlabs && slab_bytes_ < limit_bytes_ / 4 * 3) {
    size_t held = 0;
    for (const Slab& slab : slabs_[buffer_bytes]) held += slab.buffers;
    buffers = std::max(buffers, held / kGrowthDivisor);
  }
  if (slab_bytes_ + buffers * buffer_bytes > limit_bytes_) release_empty_slabs();
  buffers = std::min(buffers, (limit_bytes_ - slab_bytes_) / buffer_bytes);
  if (buffers == 0) {
    throw CacheFull(strformat("too little memory: the request needs more than the {} left for the KV cache",
                              format_bytes(limit_bytes_)));
  }

  Slab slab{allocate(buffers * buffer_bytes), buffers};
  for (size_t i = buffers; i-- > 0;) slab.free.push_back(slab.memory.get() + i * buffer_bytes);
  slab_bytes_ += buffers * buffer_bytes;
  return slabs_[buffer_bytes].emplace_back(std::move(slab));
}

// Other programs may have taken memory that was free at load. That is then met as the limit is, by making room.
Buffer CachePool::allocate(size_t bytes) {
  for (bool released = false;; released = true) {
    try {
      return backend_.allocate(bytes);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kDeviceFailed) throw;
      if (released) throw CacheFull(error.what());
      release_empty_slabs();
    }
  }
}

void CachePool::release_empty_slabs() {
  for (auto& [buffer_bytes, slabs] : slabs_) {
    slabs.remove_if([this, size = buffer_bytes](const Slab& slab) {
      const bool empty = slab.free.size() == slab.buffers;
      if (empty) slab_bytes_ -= slab.buffers * size;
      return empty;
    });
  }
}

HiddenRows::HiddenRows(CachePool& pool, int count, int width)
    : buffer_(pool.acquire(bytes(count, width))), count_(count), width_(width) {}

// Powers of two keep the pool's sizes few.
size_t HiddenRows::bytes(int count, int width) {
  return std::bit_ceil(std::max<size_t>(256, sizeof(float) * count * width));
}

float* HiddenRows::row(int index) const {
  STRETTO_CHECK(index >= 0 && index < count_);
  return reinterpret_cast<float*>(buffer_.get()) + static_cast<size_t>(index) * width_;
}

}  // namespace stretto
