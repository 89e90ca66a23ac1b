// Brings keys and values from their pages into shared memory. plan.h explains the terms, and tile.cuh the layouts.
#pragma once

#include "backend/cuda/attention/tile.cuh"

namespace stretto::cuda {

// Has the copying threads start to copy kSize dimensions of kRows rows of padded heads. Rows outside [lo, hi) arrive as
// zeros.
template <class L, int kRows, int kSize>
__device__ __forceinline__ void copy_heads(uint32_t to, const void* from, int lo, int hi, uint64_t policy) {
  constexpr int kRowPieces = kSize / 8;
  const unsigned first_row = threadIdx.x / kRowPieces;
  const unsigned piece = threadIdx.x % kRowPieces;
  const uint4* first = static_cast<const uint4*>(from) + first_row * (L::kSize / 8) + piece;
#pragma unroll
  for (int row = 0; row < kRows; row += L::kCopyThreads / kRowPieces) {
    const bool wanted = first_row + row - lo < static_cast<unsigned>(hi - lo);
    // Layouts repeat every 8 rows, which leaves few addresses to keep in registers.
    const uint32_t place = L::offset(kSize, first_row + row % 8, piece) + L::offset(kSize, row / 8 * 8, 0);
    copy_async(to + place, first + row * (L::kSize / 8), wanted ? 16 : 0, policy);
  }
}

enum Plane : uint8_t { kKeys, kValues };

// Brings K and V of each step in turn into a ring in shared memory, with zeros for the keys outside the item.
//
// Shared memory holds BF16 even if the cache is FP8. A thread then copies 16 codes and their scale into the two places
// that their values will take, and widens them there. It reads only what it copied, so that needs no barrier.
template <class L>
class KvStream {
 public:
  static constexpr int kStepBytes = L::bytes(L::kSize) + L::bytes(L::kValueSize);
  static constexpr int kRingBytes = L::kStages / 2 * kStepBytes;

  // Keys that few tiles read leave L2 first, so that partials stay.
  __device__ KvStream(const AttentionWork& work, const AttentionItem& item, int kv_head, int first_value, uint32_t ring)
      : item_(item),
        table_(work.pages + item.page_base),
        offset_(work.layer_offset + 2 * kv_head * kPlaneBytes),
        first_value_(first_value),
        policy_(cache_policy(item.path_count == 0 &&
                             (item.outcome == Outcome::kPartialPerChunk || item.queries < L::kTileQueries))),
        lo_(item.lo),
        hi_(item.hi),
        ring_(ring),
        key_(item.lo / L::kStepKeys * L::kStepKeys) {
    look_up_pages();
  }

  // For the wait on earlier kernels, which may yet write these pages.
  __device__ void prefetch() const {
    constexpr int kBytes = 64 << 10;
    constexpr int kLineBytes = 128;
#pragma unroll
    for (int at = threadIdx.x * kLineBytes; at < kBytes; at += L::kCopyThreads * kLineBytes) {
      const int page = lo_ / kPageSlots + at / (2 * kPlaneBytes);
      if (page * kPageSlots >= hi_) break;
      prefetch_to_l2(table_[page] + offset_ + at % (2 * kPlaneBytes));
    }
  }

  __device__ void start() {
#pragma unroll 1
    for (int stage = 0; stage < L::kStages - 2; stage += 2) request(kKeys), request(kValues);
    request(kKeys);
  }

  // Waits for this thread's part of the next plane, and returns its address. A barrier must follow, and then `refill`.
  __device__ uint32_t await(Plane plane) {
    await_copies<L::kStages - 2>();
    const uint32_t address = advance(read_, plane);
    if constexpr (L::kFp8) plane == kKeys ? widen<L::kSize>(address) : widen<L::kValueSize>(address);
    return address;
  }

  // Reuses the stage before the one that now holds `plane`.
  __device__ void refill(Plane plane) { request(plane == kKeys ? kValues : kKeys); }

  // The steps of the three calls above, for threads that only copy.

  __device__ bool done() const { return key_ >= hi_; }

  // Starts to copy the next plane into the next stage, as one group of copies.
  __device__ void request(Plane plane) {
    const uint32_t to = advance(written_, plane);
    if (!done())
      plane == kKeys ? copy_step<L::kSize>(to, 0, 0) : copy_step<L::kValueSize>(to, kPlaneBytes, first_value_);
    commit_copies();
    if (plane == kValues && ++turn_ == item_.turns(key_ + L::kStepKeys)) {
      turn_ = 0;
      key_ += L::kStepKeys;
      look_up_pages();
    }
  }

  // Turns this thread's FP8 codes in a stage into BF16, exactly.
  template <int kSize>
  __device__ static void widen(uint32_t stage) {
    using Part = Fp8Part<kSize>;
    constexpr int kBatch = std::min(4, L::kStepKeys / Part::kRowsAtOnce);
#pragma unroll
    for (int first = 0; first < L::kStepKeys; first += kBatch * Part::kRowsAtOnce) {
      uint4 codes[kBatch];
      uint32_t scales[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        codes[i] = load_shared(stage + Part::place(first + i * Part::kRowsAtOnce, 0));
        scales[i] = load_shared_word(stage + Part::place(first + i * Part::kRowsAtOnce, 1));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto pair = [&](uint32_t word, int index) { return multiply_bf16(spread_e4m3(word, index), scales[i]); };
        const auto eight = [&](uint32_t a, uint32_t b) {
          return uint4{pair(a, 0), pair(a, 1), pair(b, 0), pair(b, 1)};
        };
        store_shared(stage + Part::place(first + i * Part::kRowsAtOnce, 0), eight(codes[i].x, codes[i].y));
        store_shared(stage + Part::place(first + i * Part::kRowsAtOnce, 1), eight(codes[i].z, codes[i].w));
      }
    }
  }

 private:
  static constexpr int kStepPages = L::kStepKeys / kPageSlots;
  static constexpr int kSlotBytes = PlaneLayout{L::kSize, L::kFp8}.slot_bytes();
  static constexpr int kScaleOffset = PlaneLayout{L::kSize, L::kFp8}.scale_offset(0);
  static constexpr int kPlaneBytes = PlaneLayout{L::kSize, L::kFp8}.bytes();

  // The 16 codes that this thread takes of one row in every kRowsAtOnce.
  template <int kSize>
  struct Fp8Part {
    static constexpr int kRowPieces = kSize / 16;
    static constexpr int kRunPieces = PlaneLayout{L::kSize, true}.fp8_run() / 16;
    static constexpr int kRowsAtOnce = L::kCopyThreads / kRowPieces;

    __device__ static unsigned row() { return threadIdx.x / kRowPieces; }
    __device__ static unsigned piece() { return threadIdx.x % kRowPieces; }

    // Where the first or the last eight of its values go, for the row `rows_done` after its first.
    __device__ static uint32_t place(int rows_done, int half) {
      const unsigned wide_piece = (piece() / kRunPieces * 2 + half) * kRunPieces + piece() % kRunPieces;
      return L::offset(kSize, row() + rows_done % 8, wide_piece) + L::offset(kSize, rows_done / 8 * 8, 0);
    }
  };

  // Starts to copy this thread's codes of one slot of a plane, or zeros if the slot is not wanted.
  template <int kSize>
  __device__ void copy_codes(uint32_t to, int rows_done, const std::byte* plane, int slot, int first_dimension,
                             bool wanted) const {
    using Part = Fp8Part<kSize>;
    const std::byte* codes = plane + slot * kSlotBytes + first_dimension + Part::piece() * 16;
    // With a cache policy on this copy, ptxas 13.0 emits an illegal instruction.
    copy_async(to + Part::place(rows_done, 0), codes, wanted ? 16 : 0);
    copy_word_async(to + Part::place(rows_done, 1), plane + kScaleOffset + slot * 4, wanted ? 4 : 0);
  }

  __device__ uint32_t advance(int& step, Plane plane) const {
    const uint32_t address = ring_ + step + (plane == kKeys ? 0 : L::bytes(L::kSize));
    if (plane == kValues) step = step + kStepBytes == kRingBytes ? 0 : step + kStepBytes;
    return address;
  }

  __device__ void look_up_pages() {
    if (key_ >= hi_) return;
#pragma unroll
    for (int i = 0; i < kStepPages; ++i) pages_[i] = table_[key_ / kPageSlots + i];
  }

  // The slot of `key` in this turn, or -1 if the path is too short.
  __device__ int slot_of(int key) const {
    if (key < item_.path_base) return key;
    uint64_t rest = 0;  // Masked together, since an index would move the item from registers to memory.
#pragma unroll
    for (int turn = 0; turn < kMaxTailPaths; ++turn) rest |= item_.paths[turn] & -static_cast<uint64_t>(turn == turn_);
#pragma unroll 1
    for (int before = item_.path_base; before < key; ++before) rest &= rest - 1;
    return rest == 0 ? -1 : item_.path_base + __ffsll(static_cast<long long>(rest)) - 1;
  }

  // Copies a page's worth of the path's keys, from `first` on. Each lane finds one key's slot for its whole warp.
  template <int kSize>
  __device__ void gather_page(uint32_t to, int first, int plane_offset, int first_dimension) const {
    static_assert(kPageSlots == kWarpSize);
    constexpr int kRowPieces = kSize / (L::kFp8 ? 16 : 8);
    const int key = first + threadIdx.x % kWarpSize;
    const int slot = key >= lo_ && key < hi_ ? slot_of(key) : -1;
    const std::byte* found = slot < 0 ? nullptr : table_[slot / kPageSlots] + offset_ + plane_offset;
    if (!L::kFp8 && slot >= 0) found += slot % kPageSlots * kSlotBytes + 2 * first_dimension;
    const int piece = threadIdx.x % kRowPieces;
#pragma unroll 4
    for (int rows_done = 0; rows_done < kPageSlots; rows_done += L::kCopyThreads / kRowPieces) {
      const int row = rows_done + threadIdx.x / kRowPieces;
      const auto* from =
          reinterpret_cast<const std::byte*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(found), row));
      if constexpr (L::kFp8) {
        const int from_slot = __shfl_sync(kAllLanes, slot, row) & (kPageSlots - 1);
        copy_codes<kSize>(to, rows_done, from, from_slot, first_dimension, from != nullptr);
      } else {
        copy_async(to + L::offset(kSize, row, piece), from + piece * 16, from == nullptr ? 0 : 16);
      }
    }
  }

  // Copies the keys from `first` on, which lie in their own slots of `plane`.
  template <int kSize>
  __device__ void copy_page(uint32_t to, int first, const std::byte* plane, int first_dimension) const {
    if constexpr (L::kFp8) {
#pragma unroll
      for (int rows_done = 0; rows_done < kPageSlots; rows_done += Fp8Part<kSize>::kRowsAtOnce) {
        const int slot = rows_done + Fp8Part<kSize>::row();
        copy_codes<kSize>(to, rows_done, plane, slot, first_dimension, first + slot >= lo_ && first + slot < hi_);
      }
    } else {
      copy_heads<L, kPageSlots, kSize>(to, plane + 2 * first_dimension, lo_ - first, hi_ - first, policy_);
    }
  }

  template <int kSize>
  __device__ void copy_step(uint32_t to, int plane_offset, int first_dimension) const {
#pragma unroll
    for (int i = 0; i < kStepPages; ++i) {
      const int first = key_ + i * kPageSlots;
      const uint32_t page = to + L::offset(kSize, i * kPageSlots, 0);
      if (item_.path_count > 0 && first + kPageSlots > item_.path_base && first < hi_) {
        gather_page<kSize>(page, first, plane_offset, first_dimension);
      } else {
        copy_page<kSize>(page, first, pages_[i] + offset_ + plane_offset, first_dimension);
      }
    }
  }

  const AttentionItem& item_;
  const std::byte* const* table_;
  size_t offset_;
  int first_value_;
  uint64_t policy_;
  int lo_;
  int hi_;
  uint32_t ring_;
  int key_;  // Of the next request.
  int turn_ = 0;
  int read_ = 0;  // Offsets of steps in the ring.
  int written_ = 0;
  const std::byte* pages_[kStepPages];
};

}  // namespace stretto::cuda
