// RMS norms. Those that follow one another over the same rows, as Gemma's do, share a launch, and so does a
// sum of experts ahead of them.
#include <algorithm>
#include <array>
#include <span>

#include "backend/cuda/experts/sum.h"
#include "backend/cuda/ops/norm.cuh"
#include "backend/cuda/ops/row_ops.h"

namespace stretto::cuda {
namespace {

constexpr int kMaxChain = 4;
constexpr int kMaxShortThreads = 384;  // Up to here, a thread has the registers to keep its columns along a chain.

// Where a norm of a chain can find an operand.
enum class Source : uint8_t { kFirstHeld, kSecondHeld, kSum, kLastOutput, kLastInput, kMemory };

struct NormChain {
  ExpertSum sum;  // Optional.
  bool aligned = false;
  int count = 0;
  Source x_sources[kMaxChain] = {};
  Source residual_sources[kMaxChain] = {};
  Rows first_held;  // Operands that earlier launches wrote, which are all asked for at once.
  Rows second_held;
  Norm ops[kMaxChain];  // Last, as LaunchList needs.
};

template <bool kAligned>
__device__ void store_quad(const Rows& out, int row, int column, int end, float4 quad) {
  if constexpr (!kAligned) {
    const float values[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < end) store_element(out, row, column + i, values[i]);
    }
  } else if (column < end && out.element == Element::kF32) {
    *reinterpret_cast<float4*>(row_of<float>(out, row) + column) = quad;
  } else if (column < end) {
    *reinterpret_cast<uint2*>(row_of<uint16_t>(out, row) + column) = {pack_bf16(quad.x, quad.y),
                                                                      pack_bf16(quad.z, quad.w)};
  }
}

template <bool kAligned>
__device__ void normalize(const Norm& op, WarpSums& sums) {
  const int row = blockIdx.x;
  const int first = blockIdx.y * op.group;
  const int quad_stride = blockDim.x * 4;
  const float* x = row_of<float>(op.x, row) + first;
  const float* weight = row_of<float>(op.weight, 0);
  const float* residual = op.residual.data == nullptr ? nullptr : row_of<float>(op.residual, row) + first;

  // The sum goes from the last columns to the first, which are then at hand for writing.
  const int round_stride = kNormQuads * quad_stride;
  float4 values[kNormQuads];
  float4 weights[kNormQuads];
  const auto load = [&](int round) {
#pragma unroll
    for (int i = 0; i < kNormQuads; ++i) {
      const int column = round + i * quad_stride + threadIdx.x * 4;
      values[i] = load_quad<kAligned>(x, column, op.group, 0);
      weights[i] = load_quad<kAligned>(weight, column, op.group, 1);
    }
  };
  float squares = 0;
  for (int round = (op.group - 1) / round_stride * round_stride; round >= 0; round -= round_stride) {
    load(round);
    for (const float4& quad : values) squares += sum_of_squares(quad);
  }
  const float inverse = rsqrtf(block_sum(squares, sums) / op.group + op.epsilon);

  for (int round = 0; round < op.group; round += round_stride) {
    if (round > 0) load(round);
#pragma unroll
    for (int i = 0; i < kNormQuads; ++i) {
      const int column = round + i * quad_stride + threadIdx.x * 4;
      const float4 r = load_quad<kAligned>(residual, column, op.group, 0);
      store_quad<kAligned>(op.out, row, first + column, first + op.group,
                           scaled(op, inverse, values[i], weights[i], r));
    }
  }
}

// Does the sum for kQuads of the thread's runs of four columns, from `first` on, and leaves them in `sums` too.
// kBatch experts' results are on their way at once.
template <bool kAligned, int kBatch, int kQuads>
__device__ void sum_results(const ExpertSum& sum, int first, float4 (&sums)[kQuads]) {
  const int row = blockIdx.x;
  const int width = sum.out.width;
  const auto column = [&](int quad) { return first + static_cast<int>(quad * blockDim.x + threadIdx.x) * 4; };
  const ExpertChoice own = sum.choices[row * sum.top_k + min(static_cast<int>(threadIdx.x % kWarpSize), sum.top_k - 1)];
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    sums[i] = load_quad<kAligned>(sum.accumulate ? row_of<float>(sum.out, row) : nullptr, column(i), width, 0);
  }
#pragma unroll 1
  for (int rank = 0; rank < sum.top_k; rank += kBatch) {
    float4 results[kBatch][kQuads];
    const auto load = [&](auto load_one) {
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int place = __shfl_sync(kAllLanes, own.place, rank + j);
#pragma unroll
        for (int i = 0; i < kQuads; ++i) results[j][i] = load_one(place, column(i) < width ? column(i) : 0);
      }
    };
    if (sum.results.element == Element::kF32) {
      load([&](int place, int at) { return *reinterpret_cast<const float4*>(row_of<float>(sum.results, place) + at); });
    } else {
      load([&](int place, int at) {
        const uint2 pairs = *reinterpret_cast<const uint2*>(row_of<uint16_t>(sum.results, place) + at);
        return float4{low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y)};
      });
    }
#pragma unroll
    for (int j = 0; j < kBatch && rank + j < sum.top_k; ++j) {
      const float weight = __shfl_sync(kAllLanes, own.weight, rank + j);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const float4 result = results[j][i];
        sums[i] = {fmaf(weight, result.x, sums[i].x), fmaf(weight, result.y, sums[i].y),
                   fmaf(weight, result.z, sums[i].z), fmaf(weight, result.w, sums[i].w)};
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    if (column(i) >= width) sums[i] = {};
    store_quad<kAligned>(sum.out, row, column(i), width, sums[i]);
  }
}

__device__ void clear_counters(const ExpertSum& sum) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < sum.counter_count; i += gridDim.x * blockDim.x)
    sum.counters[i] = 0;
}

// Lets the next kernel start, and asks for the weights while the last one ends.
__device__ void begin_chain(const NormChain& chain) {
  release_next_kernel();
#pragma unroll 1
  for (int i = 0; i < chain.count; ++i) {
    const float* weight = row_of<float>(chain.ops[i].weight, 0);
    if (const int line = threadIdx.x * 8; weight != nullptr && line < chain.ops[i].group) prefetch_to_l2(weight + line);
  }
}

// Some GPUs hold only 1,536 threads on an SM, and only Hopper starts the next matmul early.
#if __CUDA_ARCH__ == 900
constexpr int kNormBlocks = 4;
#else
constexpr int kNormBlocks = 3;
#endif

// A block for each group of each row. Its size depends on the group's alone, and so does the order of the sum. A thread
// has the same columns all along the chain, so it reads only what it wrote itself. The bounds leave enough registers
// for the next matmul to start beside it.
template <bool kAligned>
__global__ void __launch_bounds__(kMaxNormThreads, kNormBlocks) norm_kernel(const __grid_constant__ NormChain chain) {
  __shared__ WarpSums sums[kMaxChain];
  begin_chain(chain);
  await_inputs();
  if (chain.sum.top_k > 0) {
    clear_counters(chain.sum);
    float4 quad[1];
#pragma unroll 1
    for (int first = 0; first < chain.sum.out.width; first += 4 * blockDim.x)
      sum_results<kAligned, 2>(chain.sum, first, quad);
  }
#pragma unroll 1
  for (int i = 0; i < chain.count; ++i) normalize<kAligned>(chain.ops[i], sums[i]);
}

// A thread's columns of a group that one round covers.
struct Quads {
  float4 values[kNormQuads] = {};

  __device__ static int column(int quad) { return static_cast<int>(quad * blockDim.x + threadIdx.x) * 4; }

  __device__ static Quads load(const Rows& rows, int row, int first, int size, float missing) {
    const float* values = rows.data == nullptr ? nullptr : row_of<float>(rows, row) + first;
    Quads quads;
#pragma unroll
    for (int i = 0; i < kNormQuads; ++i) quads.values[i] = load_quad<true>(values, column(i), size, missing);
    return quads;
  }
};

// A chain's launch bounds name more threads than it runs, which keeps it to 72 registers and lets it start beside the
// experts. An eager one may take all the registers of its SM.
constexpr int claimed_threads(int links, bool eager) { return links == 1 || eager ? kMaxShortThreads : 448; }
constexpr int resident_blocks(int links, bool eager) { return eager ? 1 : links == 1 ? 4 : 2; }

// The same bits for groups that one round covers. Operands are asked for ahead of their norm or stay in registers, so
// that a chain waits for memory hardly longer than one norm does. A kEager chain is full, and asks for everything at
// once.
template <int kLinks, bool kSums, bool kEager = false>
__global__ void __launch_bounds__(claimed_threads(kLinks, kEager), resident_blocks(kLinks, kEager))
    short_norm_kernel(const __grid_constant__ NormChain chain) {
  constexpr int kAhead = kEager ? kLinks : kSums ? 1 : 2;  // As many as there are registers for.
  __shared__ WarpSums sums[kLinks];
  const int row = blockIdx.x;
  const int size = kSums ? chain.sum.out.width : chain.ops[0].group;
  const int first = blockIdx.y * size;
  const auto load = [&](const Rows& rows) { return Quads::load(rows, row, first, size, 0); };
  Quads weights[kLinks];
  const auto load_weights = [&](int link) {
    if (link < kLinks) weights[link] = Quads::load(chain.ops[link].weight, 0, 0, size, 1);
  };
  begin_chain(chain);
  Quads summed;
  const auto do_sum = [&] {
    sum_results<true, kEager ? 8 : 4>(chain.sum, 0, summed.values);
    clear_counters(chain.sum);
  };
  constexpr bool kSumsFirst = kSums && !kEager;
  if constexpr (kSumsFirst) {
    await_inputs();
    do_sum();
  }
#pragma unroll
  for (int link = 0; link < kAhead; ++link) load_weights(link);
  if constexpr (!kSumsFirst) await_inputs();
  const Quads first_held = load(kLinks == 1 ? chain.ops[0].x : chain.first_held);
  const Quads second_held = load(kLinks == 1 ? chain.ops[0].residual : chain.second_held);
  if constexpr (kSums && kEager) do_sum();
  Quads x;
  Quads output;
  float squares = 0;
#pragma unroll
  for (int link = 0; link < kLinks; ++link) {
    if (!kEager && link >= chain.count) return;
    const Norm& op = chain.ops[link];
    const auto find = [&](Source source, const Rows& rows) {
      if (source == Source::kFirstHeld) return first_held;
      if (source == Source::kSecondHeld) return second_held;
      if (kSums && source == Source::kSum) return summed;
      if (link > 0 && source == Source::kLastOutput) return output;
      return link > 0 ? load(rows) : Quads{};
    };
    load_weights(link + kAhead);
    if (link == 0 || chain.x_sources[link] != Source::kLastInput) {
      x = kLinks == 1 ? first_held : find(chain.x_sources[link], op.x);
      squares = block_sum(sum_of_squares(x.values[0]) + sum_of_squares(x.values[1]), sums[link]);
    }
    const float inverse = rsqrtf(squares / size + op.epsilon);
    output = kLinks == 1 ? second_held : find(chain.residual_sources[link], op.residual);
#pragma unroll
    for (int i = 0; i < kNormQuads; ++i) {
      float4& quad = output.values[i];
      quad = Quads::column(i) < size ? scaled(op, inverse, x.values[i], weights[link].values[i], quad) : float4{};
      store_quad<true>(op.out, row, first + Quads::column(i), first + size, quad);
    }
  }
}

const std::byte* end_of(const Rows& rows) { return rows.slice(rows.count - 1, 1).columns(rows.width, 0).data; }

bool apart(const Rows& a, const Rows& b) { return !a || !b || end_of(a) <= b.data || end_of(b) <= a.data; }

bool same(const Rows& a, const Rows& b) {
  return a.data == b.data && a.count == b.count && a.width == b.width && a.stride == b.stride && a.element == b.element;
}

// Whether whatever the two share belongs to the same thread in both.
bool same_or_apart(const Rows& a, const Rows& b) { return apart(a, b) || same(a, b); }

bool clear_of_output(const Norm& op, const Rows& out) {
  return std::ranges::all_of(std::array{op.x, op.weight, op.residual, op.out},
                             [&](const Rows& rows) { return same_or_apart(rows, out); });
}

bool is_aligned(const Norm& op) {
  return op.group % 4 == 0 &&
         std::ranges::all_of(std::array{op.x, op.weight, op.residual, op.out}, holds_aligned_quads);
}

// A norm that touches the same memory with the same threads.
Norm as_norm(const ExpertSum& sum) { return {.x = sum.out, .out = sum.out, .group = sum.out.width}; }

bool can_extend(const NormChain& chain, const Norm& op) {
  const auto can_follow = [&](const Norm& earlier) {
    return earlier.x.count == op.x.count && earlier.x.width == op.x.width && earlier.group == op.group &&
           clear_of_output(op, earlier.out) && clear_of_output(earlier, op.out) && apart(op.weight, earlier.out);
  };
  return chain.count < kMaxChain && chain.aligned == is_aligned(op) &&
         (chain.sum.top_k == 0 || can_follow(as_norm(chain.sum))) &&
         std::ranges::all_of(std::span(chain.ops, chain.count), can_follow);
}

// Where the chain's next norm finds `rows`. They are held if nothing in the chain writes them and there is room.
Source find_source(NormChain& chain, const Rows& rows) {
  if (!rows) return Source::kMemory;
  for (int link = chain.count - 1; link >= 0; --link) {
    if (same(rows, chain.ops[link].out)) return link == chain.count - 1 ? Source::kLastOutput : Source::kMemory;
  }
  if (same(rows, chain.sum.out)) return Source::kSum;
  if (!chain.first_held) chain.first_held = rows;
  if (same(rows, chain.first_held)) return Source::kFirstHeld;
  if (!chain.second_held) chain.second_held = rows;
  return same(rows, chain.second_held) ? Source::kSecondHeld : Source::kMemory;
}

void extend(NormChain& chain, const Norm& op) {
  const Norm* last = chain.count > 0 ? &chain.ops[chain.count - 1] : nullptr;
  const bool same_input = last != nullptr && same(op.x, last->x) && !same(op.x, last->out);
  chain.x_sources[chain.count] = same_input ? Source::kLastInput : find_source(chain, op.x);
  chain.residual_sources[chain.count] = find_source(chain, op.residual);
  chain.ops[chain.count++] = op;
}

using NormKernel = void (*)(NormChain);

// The chain that the last launch runs, if it is one. Eager chains are full, so nothing needs to find them.
std::optional<NormChain> last_chain(Queue& queue) {
  for (const NormKernel kernel :
       std::initializer_list<NormKernel>{short_norm_kernel<1, false>, short_norm_kernel<kMaxChain, false>,
                                         short_norm_kernel<kMaxChain, true>, norm_kernel<true>, norm_kernel<false>}) {
    if (std::optional<NormChain> chain = queue.recorded().last_argument(kernel)) return chain;
  }
  return std::nullopt;
}

// A full chain over few rows does little but wait for memory, and leaves most SMs to the next kernel.
NormKernel choose_kernel(const Device& device, const NormChain& chain, const Norm& shape) {
  if (!chain.aligned) return norm_kernel<false>;
  if (norm_threads(shape.group) > kMaxShortThreads) return norm_kernel<true>;
  const bool eager = chain.count == kMaxChain && 2 * shape.x.count <= device.sm_count;
  if (chain.sum.top_k > 0) return eager ? short_norm_kernel<kMaxChain, true, true> : short_norm_kernel<kMaxChain, true>;
  if (eager) return short_norm_kernel<kMaxChain, false, true>;
  return chain.count > 1 ? short_norm_kernel<kMaxChain, false> : short_norm_kernel<1, false>;
}

void launch(Queue& queue, const NormChain& chain) {
  const bool sums = chain.sum.top_k > 0;
  const Norm shape = sums ? as_norm(chain.sum) : chain.ops[0];
  queue.launch(sums ? "experts sum and norm" : "norm", choose_kernel(queue.device(), chain, shape),
               dim3(shape.x.count, shape.x.width / shape.group), norm_threads(shape.group), 0, chain);
}

}  // namespace

void sum_experts(Queue& queue, const ExpertSum& sum) {
  launch(queue, {.sum = sum, .aligned = is_aligned(as_norm(sum))});
}

void norm(Queue& queue, const Norm& op) {
  if (op.x.count == 0) return;
  Norm grouped = op;
  if (grouped.group == 0) grouped.group = op.x.width;
  std::optional<NormChain> chain = last_chain(queue);
  if (chain && can_extend(*chain, grouped)) {
    queue.recorded().remove_last();
  } else {
    chain = NormChain{.aligned = is_aligned(grouped)};
  }
  extend(*chain, grouped);
  launch(queue, *chain);
}

std::optional<Norm> take_last_norm(Queue& queue, const Rows& x, const Rows& matmul_out) {
  const std::optional<NormChain> chain = last_chain(queue);
  if (!chain || !chain->aligned || chain->count > 1 || chain->sum.top_k > 0) return std::nullopt;
  const Norm& op = chain->ops[0];
  if (!same(op.out, x) || op.residual || op.group != x.width || op.group > 4 * kNormQuads * kMaxNormThreads ||
      !apart(op.x, op.out) || !apart(op.x, matmul_out)) {
    return std::nullopt;
  }
  queue.recorded().remove_last();
  return op;
}

}  // namespace stretto::cuda
