// Moves keys and values between slots.
#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/plan.h"
#include "backend/cuda/runtime/ptx.cuh"
#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxMoves = 64;

struct Moves {
  int count;
  KvSlot from[kMaxMoves];
  KvSlot to[kMaxMoves];
};

// Takes one word of each slot through all the moves. Slot i has it at offset(i) in its page.
template <class Word, class Offset>
__device__ void move_words(const Moves& moves, Offset offset) {
  const auto word = [&](const KvSlot& slot) { return reinterpret_cast<Word*>(slot.page + offset(slot.index)); };
  for (int i = 0; i < moves.count; ++i) prefetch_to_l2(word(moves.from[i]));
  for (int i = 0; i < moves.count; ++i) *word(moves.to[i]) = *word(moves.from[i]);
}

constexpr int plane_threads(PlaneLayout layout) { return layout.slot_pieces() + (layout.fp8 ? 1 : 0); }

// A thread takes 16 bytes of the slots of one plane, or their scales.
__global__ void __launch_bounds__(kThreads)
    move_kernel(const __grid_constant__ Moves moves, int planes, PlaneLayout layout) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < planes * layout.slot_pieces()) {
    const int plane = index / layout.slot_pieces();
    const int piece = index % layout.slot_pieces();
    move_words<uint4>(moves, [&](int slot) { return plane * layout.bytes() + layout.offset(slot, piece); });
  } else if (index < planes * plane_threads(layout)) {
    const int plane = index - planes * layout.slot_pieces();
    move_words<uint32_t>(moves, [&](int slot) { return plane * layout.bytes() + layout.scale_offset(slot); });
  }
}

}  // namespace

void move_kv(Queue& queue, const MoveKv& op) {
  if (op.moves.empty() || op.layers == 0) return;
  STRETTO_CHECK(op.moves.size() <= kMaxMoves);
  const PlaneLayout layout = plane_layout(queue.device(), op.shape);
  const auto address = [&](int slot) {
    STRETTO_CHECK(slot >= 0 && slot < std::ssize(op.pages) * kPageSlots && op.pages[slot / kPageSlots] != nullptr);
    return KvSlot{op.pages[slot / kPageSlots], slot % kPageSlots};
  };
  Moves moves{};
  for (const auto [from, to] : op.moves) {
    if (from == to) continue;
    moves.from[moves.count] = address(from);
    moves.to[moves.count++] = address(to);
  }
  const int planes = op.layers * 2 * op.shape.kv_heads;
  // It goes straight onto the stream, ahead of the next pass. In that pass's list it would make the graph a new one.
  move_kernel<<<ceil_div(planes * plane_threads(layout), kThreads), kThreads, 0, queue.stream()>>>(moves, planes,
                                                                                                   layout);
  check(cudaGetLastError(), "move KV");
}

}  // namespace stretto::cuda
