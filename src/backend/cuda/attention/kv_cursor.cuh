// Finds the keys of an item in their pages, step by step. plan.h explains the terms, and plane.h the layouts.
#pragma once

#include "backend/cuda/attention/tile.cuh"

namespace stretto::cuda {

enum Plane : uint8_t { kKeys, kValues };

// Where a key lies. The plane of its value follows.
struct KeyPlace {
  const std::byte* plane = nullptr;  // Null for a key that the item lacks, which must be read as zeros.
  int slot = 0;
};

__device__ __forceinline__ KeyPlace shuffle(KeyPlace place, int from_lane) {
  return {
      reinterpret_cast<const std::byte*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(place.plane), from_lane)),
      __shfl_sync(kAllLanes, place.slot, from_lane)};
}

template <class L>
class KvCursor {
 public:
  static constexpr int kPlaneBytes = PlaneLayout{L::kSize, L::kFp8}.bytes();

  __device__ KvCursor(const AttentionWork& work, const AttentionItem& item, int item_index, int kv_head)
      : item_(item),
        paths_(work.items[item_index].paths),
        table_(work.pages + item.page_base),
        offset_(work.layer_offset + 2 * kv_head * kPlaneBytes),
        key_(item.lo / L::kStepKeys * L::kStepKeys) {}

  __device__ int key() const { return key_; }  // The step's first.
  __device__ bool done() const { return key_ >= item_.hi; }

  // Goes on to the step's next turn, or to the next step.
  __device__ void advance() {
    if (++turn_ < item_.turns(key_ + L::kStepKeys)) return;
    turn_ = 0;
    key_ += L::kStepKeys;
  }

  __device__ const std::byte* page_of(unsigned slot) const { return table_[slot / kPageSlots]; }
  __device__ const std::byte* plane_in(const std::byte* page) const { return page + offset_; }
  __device__ const std::byte* plane_of(unsigned slot) const { return plane_in(page_of(slot)); }

  __device__ KeyPlace find(int key) const {
    const int slot = key >= item_.lo && key < item_.hi ? slot_of(key) : -1;
    return slot < 0 ? KeyPlace{} : KeyPlace{plane_of(slot), slot % kPageSlots};
  }

  // Keys that few tiles read leave L2 first, so that partials stay.
  __device__ uint64_t policy() const {
    return cache_policy(item_.path_count == 0 &&
                        (item_.outcome == Outcome::kPartialPerChunk || item_.queries < L::kTileQueries));
  }

  // kThreads neighbouring threads call this before the wait on earlier kernels, which may yet write these pages.
  template <int kThreads>
  __device__ void prefetch() const {
    constexpr int kBytes = 64 << 10;
    constexpr int kLineBytes = 128;
#pragma unroll
    for (int done = 0; done < kBytes; done += kThreads * kLineBytes) {
      const unsigned at = done + threadIdx.x % kThreads * kLineBytes;
      const int first = (item_.lo / kPageSlots + at / (2 * kPlaneBytes)) * kPageSlots;
      if (first >= item_.hi) break;
      prefetch_to_l2(plane_of(first) + at % (2 * kPlaneBytes));
    }
  }

 private:
  // The slot of `key` in this turn, or -1 if the path is too short.
  __device__ int slot_of(int key) const {
    if (key < item_.in_place_end()) return key;
    uint64_t rest = paths_[turn_];
#pragma unroll 1
    for (int before = item_.path_base; before < key; ++before) rest &= rest - 1;
    return rest == 0 ? -1 : item_.path_base + __ffsll(static_cast<long long>(rest)) - 1;
  }

  const AttentionItem& item_;
  const uint64_t* paths_;  // In memory, since an index into `item_` would move all of it there.
  const std::byte* const* table_;
  size_t offset_;
  int key_;
  int turn_ = 0;
};

// Turns 16 FP8 codes into two pieces of BF16 in shared memory, exactly.
__device__ __forceinline__ void widen_codes(uint4 codes, uint32_t scale, uint32_t first_to, uint32_t second_to) {
  const auto pair = [&](uint32_t word, int index) { return multiply_bf16(spread_e4m3(word, index), scale); };
  store_shared(first_to, uint4{pair(codes.x, 0), pair(codes.x, 1), pair(codes.y, 0), pair(codes.y, 1)});
  store_shared(second_to, uint4{pair(codes.z, 0), pair(codes.z, 1), pair(codes.w, 0), pair(codes.w, 1)});
}

}  // namespace stretto::cuda
