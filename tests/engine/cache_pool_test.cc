// How the pool grows when it is as large as a GPU's.

#include "cache/cache_pool.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <vector>

#include "backend/devices.h"
#include "backend/forwarding_backend.h"

namespace stretto {
namespace {

// Hands out addresses with no memory behind them, and counts them.
class AddressBackend final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  Buffer allocate(size_t bytes) override {
    ++allocations;
    allocated += bytes;
    void* const address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return {static_cast<std::byte*>(address), [bytes](std::byte* start) { munmap(start, bytes); }};
  }

  int allocations = 0;
  size_t allocated = 0;
};

TEST(CachePool, FillsALargeLimitInFewSlabsAndWastesLittle) {
  constexpr size_t kLimit = size_t{64} << 30;
  constexpr size_t kPage = 4 << 20;
  const size_t slack = CachePool::slack_bytes(kLimit);
  AddressBackend backend(open_backend("cpu", {.threads = 1}));
  CachePool pool(backend, kLimit);
  std::vector<PoolBuffer> pages;
  while (pool.used_bytes() < kLimit) {
    pages.push_back(pool.acquire(kPage));
    const size_t used = pool.used_bytes();
    ASSERT_LE(backend.allocated - used, used > kLimit / 8 * 7 ? slack : std::max(slack, used / 32));
    if (used == kLimit / 2) {
      EXPECT_LT(backend.allocations, used / slack / 4);
    }
  }
  EXPECT_THROW(pool.acquire(kPage), CacheFull);
}

}  // namespace
}  // namespace stretto
