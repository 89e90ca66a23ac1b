// What a block of a fused plan does before and after it attends, in its multiplying warpgroup.
#pragma once

#include "backend/cuda/attention/prepare.cuh"
#include "backend/cuda/attention/tile.cuh"
#include "backend/cuda/runtime/barriers.cuh"

namespace stretto::cuda {

// The slot of the new key if this item is to store it, and otherwise the end of its keys.
__device__ __forceinline__ int new_key_slot(const AttentionWork& work, const AttentionItem& item) {
  const int slot = work.rows[work.row_of_query(item.first_query)].slot;
  return work.op.k.data != nullptr && slot >= item.lo && slot < item.hi ? slot : item.hi;
}

// Stores the new key and value, if they are among the item's, and arrives at the barrier `stored`. Blocks for different
// slices store the same bits. Then it prepares the queries in shared memory.
template <class L>
__device__ __forceinline__ void prepare_own_heads(const AttentionWork& work, const AttentionItem& item, int kv_head,
                                                  std::byte* queries, uint32_t stored) {
  constexpr int kWarps = kWarpgroupThreads / kWarpSize;
  constexpr int kHeadsPerWarp = ceil_div(kMaxFusedGroup + 2, kWarps);
  using Preparer = HeadPreparer<L::kSize>;
  __shared__ typename Preparer::Exchange exchange[kWarps];
  const int warp = threadIdx.x / kWarpSize;
  const int row = work.row_of_query(item.first_query);
  const KvSlot slot = work.slots[row];
  const int first = new_key_slot(work, item) < item.hi ? -2 : 0;  // The key and the value count as queries -2 and -1.
  const auto head = [&](int i) {
    return i >= 0 ? kv_head * item.queries + i : work.heads + (i + 2) * work.kv_heads + kv_head;
  };
  Preparer preparer(work.op, {work.heads, work.kv_heads, work.head_size}, row, exchange[warp]);
  for (int at = threadIdx.x * kPieceBytes; at < L::bytes(L::kSize); at += kWarpgroupThreads * kPieceBytes) {
    *reinterpret_cast<uint4*>(queries + at) = {};
  }
  if (first == 0) arrive(stored);
  sync_threads<kWarpgroupThreads>(1);

  await_inputs();
  preparer.load_angles();
  typename Preparer::Head heads[kHeadsPerWarp];
#pragma unroll
  for (int turn = 0; turn < kHeadsPerWarp; ++turn) {
    if (const int i = first + turn * kWarps + warp; i < item.queries) heads[turn] = preparer.load(head(i));
  }
#pragma unroll
  for (int turn = 0; turn < kHeadsPerWarp; ++turn) {
    if (const int i = first + turn * kWarps + warp; i < item.queries) {
      preparer.transform(head(i), heads[turn]);
      if (turn == 0 && i < 0) {
        preparer.store_kv(head(i), heads[turn], {L::kSize, L::kFp8}, slot);
      } else {
        preparer.store_swizzled(heads[turn], L::kSize, queries, i, /*is_value=*/false);
      }
    }
    if (turn == 0 && first < 0) arrive(stored);
  }
}

// Ends the last block of a split tile in a fused plan. A thread folds four dimensions of a query, as `fold_kernel`
// does.
template <class L>
__device__ __forceinline__ void fold_sent_partials(const AttentionWork& work, const AttentionItem& item, int kv_head,
                                                   int slice) {
  constexpr int kQuads = L::kSliceSize / 4;
  constexpr int kBatch = 10;
  const int64_t stride = work.kv_heads * partial_floats(L::kSize) / 4;
  const int quad = slice * kQuads + threadIdx.x % kQuads;
#pragma unroll 1
  for (int query = threadIdx.x / kQuads; __any_sync(kAllLanes, query < item.queries);
       query += kWarpgroupThreads / kQuads) {
    auto* partial = reinterpret_cast<float4*>(work.partial(item.folds_from + query * item.partial_stride, kv_head));
    SoftmaxState folded;
    float4 sums = {};
#pragma unroll 1
    for (int left = item.partial_stride; left > 0; left -= kBatch, partial += kBatch * stride) {
      const int count = query < item.queries ? left : 0;
      float4* const state = partial + L::kSize / 4 + slice;
      uint4 states[kBatch];
      uint4 parts[kBatch];
      for (uint32_t least = 0; __any_sync(kAllLanes, least == 0);) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          states[i] = i < count ? load_relaxed(state + i * stride) : to_mail({kNoLogit});
          parts[i] = i < count ? load_relaxed(partial + quad + i * stride) : to_mail({});
        }
        least = ~0U;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) least = min(least, min(least_word(states[i]), least_word(parts[i])));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < count) store_relaxed(partial + quad + i * stride, {});
        if (i < count && threadIdx.x % kQuads == 0) store_relaxed(state + i * stride, {});
        sums = Fold(folded, {from_mail(states[i]).x, from_mail(states[i]).y})(sums, from_mail(parts[i]));
      }
    }
    if (const int dimension = dimension_at(4 * quad); query < item.queries && dimension < work.head_size) {
      *reinterpret_cast<uint2*>(work.result(item.first_query + query, kv_head) + dimension) = normalize(sums, folded);
    }
  }
}

}  // namespace stretto::cuda
