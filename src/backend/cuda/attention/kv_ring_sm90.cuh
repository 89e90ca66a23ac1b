// The ring of keys and values in Hopper's shared memory, and the warpgroup that fills it.
//
// Each of its warps brings a *strip* of 16 keys of every step. A strip whose keys are all in the item, and in their own
// slots, is one bulk copy; the lanes gather any other. FP8 codes pass through registers, where they are widened.
#pragma once

#include "backend/cuda/attention/kv_cursor.cuh"
#include "backend/cuda/runtime/ptx_sm90.cuh"

namespace stretto::cuda {

inline constexpr int kStripKeys = 16;
inline constexpr int kStrips = kWarpgroupThreads / kWarpSize;

template <class L>
struct RingBarriers {
  uint64_t full[2 * L::kMostSteps];
  uint64_t free[2 * L::kMostSteps];
  uint64_t stored;  // In a fused plan, says that the new key and value are in their slot.
};

// A step's place in the ring: a stage for the L::kKeySize dimensions of K that the block reads, and one for the
// L::kValueSize of V.
template <class L>
class KvRing {
 public:
  // A `paired` block shares its keys with the other one of its cluster.
  __device__ KvRing(uint32_t first, RingBarriers<L>& barriers, bool paired)
      : first_(first), barriers_(shared_address(&barriers)), paired_(paired) {}

  // All threads call this. `readers` counts the warps that multiply, in both blocks of a pair.
  __device__ void initialize(int readers) const {
    if (threadIdx.x < 2 * L::kMostSteps) {
      init_barrier(full(kKeys) + threadIdx.x * sizeof(uint64_t), kStrips);
      init_barrier(free(kKeys) + threadIdx.x * sizeof(uint64_t), readers);
      if (L::kFused && threadIdx.x == 0) init_barrier(stored(), kWarpgroupThreads);
      publish_shared();
    }
    __syncthreads();
    if (paired() || L::kHalves) sync_cluster();
  }

  __device__ bool paired() const { return L::kMayPair && paired_; }
  __device__ uint32_t address(Plane plane) const {
    return first_ + step_ * L::kStepBytes + plane * L::bytes(L::kKeySize);
  }
  __device__ uint32_t full(Plane plane) const { return barriers_ + (2 * step_ + plane) * sizeof(uint64_t); }
  __device__ uint32_t free(Plane plane) const { return full(plane) + sizeof(RingBarriers<L>::full); }
  __device__ uint32_t stored() const { return barriers_ + offsetof(RingBarriers<L>, stored); }

  __device__ uint32_t await_free(Plane plane) const {
    await_phase(free(plane), parity_ ^ 1);
    return address(plane);
  }

  // What lanes wrote, unlike a bulk copy, needs a fence before wgmma reads it.
  __device__ uint32_t await_full(Plane plane, bool by_lanes) const {
    await_phase(full(plane), parity_);
    if (by_lanes) publish_shared();
    return address(plane);
  }

  // Frees the stage whose `free` was `barrier`, once this warp has read it.
  __device__ void release(uint32_t barrier) const {
    const int lane = threadIdx.x % kWarpSize;
    if (paired()) {
      if (lane < 2) arrive_in_cluster(address_in_block(barrier, lane));
    } else if (lane == 0) {
      arrive(barrier);
    }
  }

  __device__ void advance() {
    if (++step_ < (dynamic_shared_bytes() >= L::kSharedBytes + L::kStepBytes ? L::kMostSteps : L::kStages / 2)) return;
    step_ = 0;
    parity_ ^= 1;
  }

 private:
  uint32_t first_;
  uint32_t barriers_;
  bool paired_;
  int step_ = 0;
  uint32_t parity_ = 0;
};

// One warp's work on its strip of every step.
template <class L>
class StripCopier {
 public:
  // The keys in [item.lo, bulk_end) may be copied in bulk, and a slice of the head starts at `first_dimension`.
  __device__ StripCopier(KvCursor<L> cursor, KvRing<L> ring, const AttentionItem& item, int bulk_end,
                         int first_dimension)
      : cursor_(cursor),
        ring_(ring),
        policy_(cursor.policy()),
        item_(item),
        bulk_end_(bulk_end),
        slice_offset_(PlaneLayout{L::kSize, L::kFp8}.offset(0, PlaneLayout{first_dimension, L::kFp8}.slot_pieces())) {}

  __device__ void run() {
    if constexpr (L::kFp8) {
      widen_steps();
    } else {
      copy_steps();
    }
  }

 private:
  // A lane's half of up to 128 dimensions of one key or value, on their way from memory.
  struct Codes {
    static constexpr int kPieces = std::min(L::kSize, 128) / 32;
    uint4 pieces[kPieces];
    uint32_t scale;
  };

  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  __device__ int first_key() const { return cursor_.key() + strip_ * kStripKeys; }

  // From a key's plane to the first panel or piece that the block reads.
  __device__ int offset(Plane plane) const {
    return plane == kValues ? KvCursor<L>::kPlaneBytes + slice_offset_ : L::kHalves ? slice_offset_ : 0;
  }

  // The key that this lane looks after, which in a fused plan may be the new one.
  __device__ KeyPlace find_own_key() const {
    if (L::kFused && first_key() + kStripKeys > bulk_end_) await_phase(ring_.stored(), 0);
    return cursor_.find(first_key() + lane() % kStripKeys);
  }

  __device__ void fill(Plane plane) const {
    __syncwarp();
    if (lane() == 0) arrive(ring_.full(plane));
  }

  __device__ void copy_steps() {
#pragma unroll 1
    for (; !cursor_.done(); cursor_.advance(), ring_.advance()) {
      if (first_key() >= item_.lo && first_key() + kStripKeys <= bulk_end_) {
        const std::byte* keys = cursor_.plane_of(first_key()) + strip_ % 2 * 2 * group_bytes(L::kSize);
        copy_strip<L::kKeySize>(kKeys, keys + offset(kKeys));
        copy_strip<L::kValueSize>(kValues, keys + offset(kValues));
      } else {
        const KeyPlace found = find_own_key();
        gather_strip<L::kKeySize>(kKeys, found);
        gather_strip<L::kValueSize>(kValues, found);
      }
    }
    commit_copies();
    await_copies<0>();
  }

  // The blocks of a pair take the strips in turn, and each expects them all.
  template <int kSize>
  __device__ void copy_strip(Plane plane, const std::byte* from) const {
    constexpr int kBytes = 2 * group_bytes(kSize);
    constexpr int kCopies = kSize == L::kSize ? 1 : 2;  // A slice's groups lie apart.
    const uint32_t to = ring_.await_free(plane) + strip_ * kBytes;
    if (!elect_lane()) return;
    arrive_expecting(ring_.full(plane), kBytes);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const uint32_t part_to = to + i * group_bytes(kSize);
      const std::byte* part_from = from + i * group_bytes(L::kSize);
      if (!ring_.paired()) {
        copy_bulk(part_to, part_from, kBytes / kCopies, ring_.full(plane), policy_);
      } else if (strip_ % 2 == blockIdx.x % 2) {
        multicast_bulk(part_to, part_from, kBytes / kCopies, ring_.full(plane), policy_);
      }
    }
  }

  template <int kSize>
  __device__ void gather_strip(Plane plane, KeyPlace found) const {
    const uint32_t stage = ring_.await_free(plane);
#pragma unroll
    for (int done = 0; done < kStripKeys; done += kWarpSize / 8) {
      const int row = done + lane() / 8;
      const KeyPlace place = shuffle(found, row);
      const uint32_t to = stage + swizzled_offset(kSize, strip_ * kStripKeys + row, lane() % 8);
      const std::byte* from = place.plane + offset(plane) + swizzled_offset(L::kSize, place.slot, lane() % 8);
#pragma unroll
      for (int at = 0; at < group_bytes(kSize); at += kPanelBytes) {
        copy_async(to + at, from + at, place.plane == nullptr ? 0 : kPieceBytes);
      }
    }
    expect_copies(ring_.full(plane));
    fill(plane);
  }

  // The codes are loaded a step ahead, and brought to L2 earlier still.
  __device__ void widen_steps() {
    Codes keys{};
    Codes values{};
    KeyPlace place = find_own_key();
    load_codes(keys, place, kKeys, 0);
    load_codes(values, place, kValues, 0);
#pragma unroll 1
    for (; !cursor_.done(); ring_.advance()) {
      cursor_.advance();
      const KeyPlace next = find_own_key();
      if (const int ahead = first_key() + 2 * L::kStepKeys; strip_ % 2 == 0 && ahead < item_.hi && elect_lane()) {
        prefetch_bulk(cursor_.plane_of(ahead), 2 * KvCursor<L>::kPlaneBytes);
      }
      widen_strip<L::kKeySize>(kKeys, keys, place, next);
      widen_strip<L::kValueSize>(kValues, values, place, next);
      place = next;
    }
  }

  __device__ void load_codes(Codes& codes, KeyPlace place, Plane plane, int first_piece) const {
    constexpr PlaneLayout kLayout{L::kSize, true};
    codes.scale = 0;  // Any code is finite once it is widened, so the old ones may stay.
    if (place.plane == nullptr) return;
    const std::byte* from = place.plane + offset(plane);
#pragma unroll
    for (int i = 0; i < Codes::kPieces; ++i) {
      codes.pieces[i] =
          load_global(from + kLayout.offset(place.slot, first_piece + 2 * i + lane() / kStripKeys), policy_);
    }
    codes.scale = __ldcg(
        reinterpret_cast<const uint32_t*>(place.plane + plane * kLayout.bytes() + kLayout.scale_offset(place.slot)));
  }

  template <int kSize>
  __device__ void widen_strip(Plane plane, Codes& codes, KeyPlace place, KeyPlace next) const {
    constexpr int kLoads = kSize / 32 / Codes::kPieces;
    const int row = strip_ * kStripKeys + lane() % kStripKeys;
    const uint32_t first = ring_.await_free(plane) + swizzled_offset(kSize, row, lane() / kStripKeys * 2);
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      if (load > 0) load_codes(codes, place, plane, 2 * load * Codes::kPieces);
#pragma unroll
      for (int i = 0; i < Codes::kPieces; ++i) {
        // Under the swizzle, a step within a panel's row is an exclusive or.
        const uint32_t to = (first ^ i % 2 * 4 * kPieceBytes) + (load * Codes::kPieces + i) / 2 * kPanelBytes;
        widen_codes(codes.pieces[i], codes.scale, to, to ^ kPieceBytes);
      }
    }
    fill(plane);
    load_codes(codes, next, plane, 0);
  }

  KvCursor<L> cursor_;
  KvRing<L> ring_;
  uint64_t policy_;
  const AttentionItem& item_;
  int strip_ = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize % kStrips, 0);
  int bulk_end_;
  int slice_offset_;
};

}  // namespace stretto::cuda
