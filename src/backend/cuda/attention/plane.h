// How keys and values lie in a page. A layer is [kv_heads][K, V] *planes*, and a plane has a padded head for each slot,
// in *pieces* of 16 bytes. V has each run of 32 dimensions transposed as 4 x 4 pairs, so that a thread's share of the
// tensor cores' result is 8 neighbouring dimensions.
//
// A BF16 plane is laid out as wgmma reads it, so that Hopper can copy it in bulk: see `swizzled_offset`.
//
// An FP8 plane is [pieces][kPageSlots], so that the lanes of a warp can take a slot each. A word for each slot follows:
// the power of two that widens its codes, twice in BF16.
#pragma once

#include "backend/attention.h"

namespace stretto::cuda {

inline constexpr int kPieceBytes = 16;
inline constexpr int kPanelSize = 64;
inline constexpr int kPanelBytes = 1024;

// Eight heads of `size` BF16 values make a *group*, which is a run of *panels*: 8 rows by 64 dimensions, with the
// 128-byte swizzle.
constexpr int group_bytes(int size) { return size / kPanelSize * kPanelBytes; }

constexpr int swizzled_offset(int size, unsigned row, unsigned piece) {
  return static_cast<int>(row / 8 * group_bytes(size) + piece / 8 * kPanelBytes +
                          (row % 8 * 8 + (piece ^ row) % 8) * kPieceBytes);
}

struct PlaneLayout {
  int size = 0;  // Of a padded head.
  bool fp8 = false;

  constexpr int slot_pieces() const { return (fp8 ? size : 2 * size) / kPieceBytes; }
  constexpr int offset(int slot, int piece) const {
    return fp8 ? (piece * kPageSlots + slot) * kPieceBytes : swizzled_offset(size, slot, piece);
  }
  constexpr int scale_offset(int slot) const { return kPageSlots * slot_pieces() * kPieceBytes + 4 * slot; }
  constexpr int bytes() const { return scale_offset(fp8 ? kPageSlots : 0); }
};

}  // namespace stretto::cuda
