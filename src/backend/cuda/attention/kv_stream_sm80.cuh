// Brings K and V of each step in turn into a ring in shared memory, with zeros for the keys outside the item. All
// threads of the block copy. The copies take no cache policy, since ptxas 13.0 can make an illegal instruction of one.
//
// Shared memory holds BF16 even if the cache is FP8. A thread then copies 16 codes and their scale into the two places
// that their values will take, and widens them there. It reads only what it copied, so that needs no barrier.
#pragma once

#include "backend/cuda/attention/kv_cursor.cuh"

namespace stretto::cuda {

// L::offset(row, piece) is the place of a piece within a stage of L::kStageBytes.
template <class L>
class KvStream {
 public:
  __device__ KvStream(KvCursor<L> cursor, const AttentionItem& item, uint32_t ring)
      : cursor_(cursor), item_(item), ring_(ring) {
    look_up_pages();
  }

  __device__ void start() {
#pragma unroll 1
    for (int stage = 0; stage < L::kStages - 2; stage += 2) request(kKeys), request(kValues);
    request(kKeys);
  }

  // Waits for the next plane, refills the stage before it, and returns its address.
  __device__ uint32_t next(Plane plane) {
    await_copies<L::kStages - 2>();
    const uint32_t address = advance(read_);
    if constexpr (L::kFp8) widen(address);
    __syncthreads();
    request(plane == kKeys ? kValues : kKeys);
    return address;
  }

 private:
  static constexpr int kStepPages = L::kStepKeys / kPageSlots;
  static constexpr int kWarps = L::kThreads / kWarpSize;
  static constexpr int kPieces = PlaneLayout{L::kSize, L::kFp8}.slot_pieces();
  static_assert(kPageSlots == kWarpSize && kPieces % kWarps == 0);

  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  __device__ static unsigned warp() { return threadIdx.x / kWarpSize; }

  __device__ uint32_t advance(int& stage) const {
    const uint32_t address = ring_ + stage * L::kStageBytes;
    stage = (stage + 1) % L::kStages;
    return address;
  }

  __device__ void look_up_pages() {
    if (cursor_.done()) return;
#pragma unroll
    for (int i = 0; i < kStepPages; ++i) pages_[i] = cursor_.page_of(cursor_.key() + i * kPageSlots);
  }

  // Starts to copy the next plane into the next stage, as one group of copies.
  __device__ void request(Plane plane) {
    const uint32_t stage = advance(written_);
    if (!cursor_.done()) copy_step(stage, plane * KvCursor<L>::kPlaneBytes);
    commit_copies();
    if (plane == kKeys) return;
    cursor_.advance();
    look_up_pages();
  }

  __device__ void copy_step(uint32_t stage, int plane_offset) const {
#pragma unroll
    for (int i = 0; i < kStepPages; ++i) {
      const int first = cursor_.key() + i * kPageSlots;
      const uint32_t to = stage + L::offset(i * kPageSlots, 0);
      const std::byte* plane = cursor_.plane_in(pages_[i]) + plane_offset;
      if (item_.path_count > 0 && first + kPageSlots > item_.path_base) {
        gather_page(to, cursor_.find(first + lane()), plane_offset);
      } else if constexpr (L::kFp8) {
        copy_codes(to, plane, lane(), has_key(first + lane()));
      } else {
        copy_page(to, plane, first);
      }
    }
  }

  __device__ bool has_key(int key) const { return static_cast<unsigned>(key - item_.lo) < item_.hi - item_.lo; }

  // Threads take the plane's pieces in the order that they lie, and undo the swizzle.
  __device__ void copy_page(uint32_t to, const std::byte* plane, int first_key) const {
    constexpr int kPanelPieces = kPanelBytes / kPieceBytes;
    constexpr int kPanels = L::kSize / kPanelSize;
    const unsigned row = threadIdx.x / 8 % 8;
    const unsigned panel = threadIdx.x / kPanelPieces;
    const int own_key = first_key + panel / kPanels * 8 + row;
    const uint32_t own = to + L::offset(panel / kPanels * 8 + row, panel % kPanels * 8 + (threadIdx.x ^ row) % 8);
#pragma unroll
    for (int done = 0; done < kPageSlots / 8 * kPanels; done += L::kThreads / kPanelPieces) {
      copy_async(own + L::offset(done / kPanels * 8, done % kPanels * 8),
                 plane + done * kPanelBytes + threadIdx.x * kPieceBytes,
                 has_key(own_key + done / kPanels * 8) ? kPieceBytes : 0);
    }
  }

  // Each lane has found one key for its whole warp.
  __device__ void gather_page(uint32_t to, KeyPlace found, int plane_offset) const {
    if (L::kFp8) return copy_codes(to, found.plane + plane_offset, found.slot, found.plane != nullptr);
    const int piece = threadIdx.x % kPieces;
#pragma unroll 4
    for (int done = 0; done < kPageSlots; done += L::kThreads / kPieces) {
      const int row = done + threadIdx.x / kPieces;
      const KeyPlace place = shuffle(found, row);
      copy_async(to + L::offset(row, piece), place.plane + plane_offset + swizzled_offset(L::kSize, place.slot, piece),
                 place.plane == nullptr ? 0 : kPieceBytes);
    }
  }

  // A lane copies its own key, and the warps take its pieces in turn.
  __device__ static void copy_codes(uint32_t to, const std::byte* plane, int slot, bool wanted) {
    constexpr PlaneLayout kLayout{L::kSize, true};
#pragma unroll
    for (int done = 0; done < kPieces; done += kWarps) {
      const uint32_t own = to + L::offset(lane(), 2 * (done + warp()));
      copy_async(own, plane + kLayout.offset(slot, done + warp()), wanted ? kPieceBytes : 0);
      copy_word_async(own + kPieceBytes, plane + kLayout.scale_offset(slot), wanted ? 4 : 0);
    }
  }

  __device__ static void widen(uint32_t stage) {
    constexpr int kCopies = kStepPages * kPieces / kWarps;
    const auto own = [&](int i) {
      return stage + L::offset(i % kStepPages * kPageSlots + lane(), 2 * (i / kStepPages * kWarps + warp()));
    };
    uint4 codes[kCopies];
    uint32_t scales[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      codes[i] = load_shared(own(i)), scales[i] = load_shared_word(own(i) + kPieceBytes);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) widen_codes(codes[i], scales[i], own(i), own(i) + kPieceBytes);
  }

  KvCursor<L> cursor_;  // At the next request.
  const AttentionItem& item_;
  uint32_t ring_;
  int read_ = 0;  // Stages of the ring.
  int written_ = 0;
  const std::byte* pages_[kStepPages];  // Looked up a step before they are used.
};

}  // namespace stretto::cuda
