// Moves keys and values between slots.
#include "backend/cuda/attention/attention.h"
#include "backend/cuda/runtime/ptx.cuh"
#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxMoves = 64;

// The slots are those of the pages' first plane.
struct Moves {
  int count;
  const uint4* from[kMaxMoves];
  uint4* to[kMaxMoves];
};

// A thread takes 16 bytes of one plane (a layer's K or V for one head) through all the moves.
__global__ void __launch_bounds__(kThreads)
    move_kernel(const __grid_constant__ Moves moves, int planes, int slot_pieces) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int count = index < planes * slot_pieces ? moves.count : 0;
  const int offset = index / slot_pieces * kPageSlots * slot_pieces + index % slot_pieces;
  for (int i = 0; i < count; ++i) prefetch_to_l2(moves.from[i] + offset);
  for (int i = 0; i < count; ++i) moves.to[i][offset] = moves.from[i][offset];
}

}  // namespace

void move_kv(Queue& queue, const MoveKv& op) {
  if (op.moves.empty() || op.layers == 0) return;
  STRETTO_CHECK(op.moves.size() <= kMaxMoves);
  const int layer_planes = 2 * op.shape.kv_heads;
  const int slot_pieces = static_cast<int>(page_layer_bytes(op.shape) / (layer_planes * kPageSlots * sizeof(uint4)));
  const auto address = [&](int slot) {
    STRETTO_CHECK(slot >= 0 && slot < std::ssize(op.pages) * kPageSlots && op.pages[slot / kPageSlots] != nullptr);
    return reinterpret_cast<uint4*>(op.pages[slot / kPageSlots]) + slot % kPageSlots * slot_pieces;
  };
  Moves moves{};
  for (const auto [from, to] : op.moves) {
    if (from == to) continue;
    moves.from[moves.count] = address(from);
    moves.to[moves.count++] = address(to);
  }
  const int planes = op.layers * layer_planes;
  // It goes straight onto the stream, ahead of the next pass. In that pass's list it would make the graph a new one.
  move_kernel<<<ceil_div(planes * slot_pieces, kThreads), kThreads, 0, queue.stream()>>>(moves, planes, slot_pieces);
  check(cudaGetLastError(), "move KV");
}

}  // namespace stretto::cuda
