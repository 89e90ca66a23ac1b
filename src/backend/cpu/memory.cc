#include "backend/cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "backend/cpu/system.h"
#include "base/error.h"

namespace stretto::cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kArenaBlock = size_t{64} << 20;

[[noreturn]] void out_of_memory(size_t bytes) {
  fail("out of memory: {} more is needed, and {} is available", format_bytes(bytes), format_bytes(available_memory()));
}

}  // namespace

Buffer allocate_lazily(size_t bytes) {
  if (bytes < kHugePage) {
    void* data = std::aligned_alloc(kAlignment, round_up(bytes + 1, kAlignment));
    if (data == nullptr) out_of_memory(bytes);
    return {static_cast<std::byte*>(data), [](std::byte* pointer) { std::free(pointer); }};
  }
  const size_t mapped = bytes + kHugePage;
  if (mapped < bytes) out_of_memory(bytes);
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) out_of_memory(bytes);
  auto* data = reinterpret_cast<std::byte*>(round_up<uintptr_t>(reinterpret_cast<uintptr_t>(base), kHugePage));
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return {data, [base, mapped](std::byte*) { munmap(base, mapped); }};
}

void Scratch::grow(size_t bytes) {
  const size_t capacity = std::max(bytes, 2 * capacity_);
  buffer_ = allocate_lazily(capacity);
  capacity_ = capacity;
}

std::shared_ptr<std::byte> Arena::take(size_t bytes) {
  bytes = round_up(bytes, kAlignment);
  if (bytes > capacity_ - used_ || !block_) {
    // A piece is about to be filled, and the system would answer too large a one by ending the process.
    if (bytes > available_memory()) out_of_memory(bytes);
    const size_t capacity = std::max(bytes, kArenaBlock);
    block_ = allocate_lazily(capacity);
    capacity_ = capacity;
    used_ = 0;
  }
  used_ += bytes;
  return {block_, block_.get() + used_ - bytes};
}

void Arena::rewind() {
  if (block_.use_count() == 1) used_ = 0;
}

}  // namespace stretto::cpu
