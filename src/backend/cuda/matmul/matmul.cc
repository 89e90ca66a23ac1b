// Chooses how a matmul is cut up. Only the splits along the inputs touch the arithmetic, and they are fixed at load.
#include "backend/cuda/matmul/matmul.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <array>
#include <limits>
#include <span>
#include <tuple>

#include "backend/cuda/matmul/kernel.h"
#include "backend/cuda/matmul/repack.h"
#include "base/error.h"

namespace stretto::cuda {
namespace {

// Splits cost time when rows are many, so there are no more than it takes to make them short.
constexpr int kMaxSplits = 4;
constexpr int kMinSplitBlocks = 8;
constexpr int kShortSplitBlocks = 22;

// Shared memory for a narrow tile on sm_90. Blocks that start early go wherever there is room, so a block that should
// have its SM to itself takes over half. With 4 bits, that leaves enough for attention to start beside it.
struct SharedBytes {
  int lone = 0;
  int paired = 0;
};
constexpr SharedBytes kBf16Shared{186 << 10, 110 << 10};
constexpr SharedBytes kEightBitShared{186 << 10, 72 << 10};
constexpr SharedBytes kFourBitShared{120 << 10, 100 << 10};

struct Tiling {
  int tile_rows = 0;
  bool split_k = false;
};

std::span<const int> tile_row_choices(const Device& device) {
  return device.hopper ? std::span<const int>(kSm90TileRows) : std::span<const int>(kSm80TileRows);
}

// A rough count of cycles, good enough to rank tilings.
double estimate_cycles(const Device& device, const PackedMatrix& weights, int rows, Tiling tiling) {
  constexpr double kL2BytesPerCycle = 45;  // For one SM.
  constexpr double kCyclesPerRow = 4;      // Of the tensor cores, for one block.
  constexpr double kMeetingCycles = 1500;
  const int parts = tiling.split_k ? weights.splits : 1;
  const int items = weights.tiles * ceil_div(rows, tiling.tile_rows) * parts;
  const double block = std::max(kCyclesPerRow * std::max(tiling.tile_rows, kMaxNarrowRows),
                                stage_bytes(weights.block_bytes, tiling.tile_rows) / kL2BytesPerCycle);
  const double transfer = 2 * sizeof(float) * kTileRows * std::min(rows, tiling.tile_rows) / kL2BytesPerCycle;
  const int saves = tiling.split_k ? 1 : holds_totals(tiling.tile_rows) ? 0 : weights.splits - 1;
  const double ending = (2 * saves + 1) * transfer + saves * kMeetingCycles;
  return ceil_div(items, device.sm_count) * (block * weights.blocks / parts + ending);
}

Tiling choose_tiling(const Device& device, const PackedMatrix& weights, int rows) {
  Tiling best;
  double best_cycles = std::numeric_limits<double>::infinity();
  for (const int tile_rows : tile_row_choices(device)) {
    if (tile_rows < std::min(rows, 32)) continue;
    const int split_k_items = weights.tiles * ceil_div(rows, tile_rows) * weights.splits;
    const bool may_split_k = weights.splits > 1 && tile_rows <= kMaxSplitKRows && split_k_items <= device.sm_count &&
                             split_k_items * kTileRows * tile_rows <= kCounters;
    for (const bool split_k : {false, true}) {
      if (split_k && !may_split_k) continue;
      const double cycles = estimate_cycles(device, weights, rows, {tile_rows, split_k});
      if (cycles >= best_cycles) continue;
      best = {tile_rows, split_k};
      best_cycles = cycles;
    }
    if (tile_rows >= rows) break;
  }
  return best;
}

// Asking the runtime for the driver's function keeps the program free of a link to the driver.
PFN_cuTensorMapEncodeTiled_v12000 find_map_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr),
        "find cuTensorMapEncodeTiled");
#else
  check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault), "find cuTensorMapEncodeTiled");
#endif
  STRETTO_CHECK(function != nullptr);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMap encode_map(const Rows& x, int box_rows) {
  static const PFN_cuTensorMapEncodeTiled_v12000 encode = find_map_encoder();
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(x.width), static_cast<cuuint64_t>(x.count)};
  const cuuint64_t stride = x.stride * element_bytes(x.element);
  const cuuint32_t box[] = {kBlockColumns, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map{};
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, x.data, sizes, &stride, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  STRETTO_CHECK(status == CUDA_SUCCESS);
  return map;
}

// Every layer multiplies the same few buffers, and the GPU is idle while a pass is recorded.
CUtensorMap map_rows(const Rows& x, int box_rows) {
  struct Known {
    std::tuple<const std::byte*, int, int, int, int> key;
    CUtensorMap map;
  };
  thread_local std::array<Known, 16> known{};
  thread_local size_t oldest = 0;
  const decltype(Known::key) key{x.data, x.count, x.width, x.stride, box_rows};
  if (const auto* found = std::ranges::find(known, key, &Known::key); found != known.end()) return found->map;
  return (known[oldest++ % known.size()] = {key, encode_map(x, box_rows)}).map;
}

void launch_matmul(Queue& queue, const char* name, MatmulParams matmul, int tile_rows) {
  const Device& device = queue.device();
  const PackedMatrix& weights = matmul.weights;
  const Rows& out = matmul.out;
  STRETTO_CHECK(is_aligned_operand(matmul.x) && matmul.x.width == weights.inputs && out.width == weights.outputs);
  STRETTO_CHECK(!matmul.accumulate || out.element == Element::kF32);
  matmul.paired_out = !weights.gated && out.width % 2 == 0 && out.stride % 2 == 0 &&
                      reinterpret_cast<uintptr_t>(out.data) % (2 * element_bytes(out.element)) == 0;

  const bool narrow = tile_rows <= kMaxNarrowRows;
  const int items = weights.tiles * matmul.row_tiles * (matmul.split_k ? weights.splits : 1);
  const bool grouped = matmul.groups.groups != nullptr;
  // Two blocks on an SM hide each other's pauses: between short items, or for decoding 4-bit codes.
  const bool four_bits = weights.packing == Packing::kAffine4 || weights.packing == Packing::kNvfp4;
  const bool pauses = grouped || four_bits;
  const bool paired = !device.hopper || (tile_rows <= kMaxPairedRows && pauses && items > device.sm_count);
  const int most = device.sm_count * (paired ? 2 : 1);
  const int grid = ceil_div(items, ceil_div(items, most));
  Workspace workspace(queue);
  if (matmul.split_k) {
    matmul.partials = reinterpret_cast<float*>(queue.counters());
  } else if (weights.splits > 1 && !holds_totals(tile_rows)) {
    matmul.partials = workspace.take<float>(grid * kTileRows * tile_rows);
  }

  const int stage = stage_bytes(weights.block_bytes, tile_rows);
  if (!device.hopper) {
    const auto kernel = sm80_matmul_kernel(weights.packing, tile_rows);
    return queue.launch(name, kernel.function, grid, kernel.threads, sm80_stages(tile_rows) * stage, matmul);
  }
  const SharedBytes room = four_bits                           ? kFourBitShared
                           : weights.packing == Packing::kBf16 ? kBf16Shared
                                                               : kEightBitShared;
  const int shared_bytes = paired ? room.paired : narrow ? room.lone : device.shared_bytes;
  matmul.box_rows = std::min(matmul.x.count, tile_rows);
  matmul.stages = device.racecheck ? kSm90MinStages : shared_bytes / (stage + kSm90BarrierBytes);
  matmul.reads_once = narrow && (grouped || matmul.row_tiles == 1);
  matmul.lanes_free = device.racecheck;
  const auto kernel = sm90_matmul_kernel(weights.packing, tile_rows);
  const int share_bytes = keeps_own_share(tile_rows) ? max_share_rows(tile_rows) * kTileRows * sizeof(float) : 0;
  queue.launch(name, kernel.function, grid, kernel.threads, ring_bytes(matmul, tile_rows) + share_bytes, matmul,
               map_rows(matmul.x, matmul.box_rows));
}

}  // namespace

bool is_aligned_operand(const Rows& x) {
  return x.element == Element::kBf16 && reinterpret_cast<uintptr_t>(x.data) % 16 == 0 && x.stride % 8 == 0;
}

int choose_splits(const Device& device, const PackedMatrix& weights) {
  const int filling = device.sm_count / weights.tiles;
  const int worthwhile = std::max(filling / 2, ceil_div(weights.blocks, kShortSplitBlocks));
  const int wanted = std::min({filling, worthwhile, weights.blocks / kMinSplitBlocks});
  // BF16 waits for memory alone, so it gains from the SMs that one split fewer would leave idle.
  if (weights.packing == Packing::kBf16 && filling == kMaxSplits && wanted == kMaxSplits - 1) return kMaxSplits;
  // One split fewer is worth it if two tiles of rows can then use split-K.
  return std::clamp(wanted, 1, filling / 2 == kMaxSplits - 1 ? kMaxSplits - 1 : kMaxSplits);
}

std::unique_ptr<Matrix> load_matrix(Queue& queue, const MatrixSource& source) {
  const MatrixSource* const sources[] = {&source};
  PackedWeights weights = repack(queue, sources);
  weights.matrix.splits = choose_splits(queue.device(), weights.matrix);
  return std::make_unique<DeviceMatrix>(std::move(weights));
}

void matmul(Queue& queue, const Matmul& op) {
  if (op.x.count == 0) return;
  const PackedMatrix& weights = packed(*op.weights);
  const Tiling tiling = choose_tiling(queue.device(), weights, op.x.count);
  launch_matmul(queue, weights.gated ? "gated matmul" : "matmul",
                {.weights = weights,
                 .x = op.x,
                 .out = op.out,
                 .row_tiles = ceil_div(op.x.count, tiling.tile_rows),
                 .scale = op.scale,
                 .accumulate = op.accumulate,
                 .split_k = tiling.split_k},
                tiling.tile_rows);
}

int group_rows(const Device& device, int typical_rows) {
  const std::span<const int> choices = tile_row_choices(device);
  // A little room above the mean spares most matrices a second group.
  const auto roomy = std::ranges::lower_bound(choices, typical_rows + std::max(typical_rows / 4, 6));
  return roomy == choices.end() ? choices.back() : *roomy;
}

void grouped_matmul(Queue& queue, Rows x, const PackedMatrix& bank, const RowGroups& groups, Rows out) {
  STRETTO_CHECK(bank.splits == 1);
  launch_matmul(queue, bank.gated ? "experts gated matmul" : "experts matmul",
                {.weights = bank, .x = x, .out = out, .groups = groups, .row_tiles = groups.capacity}, groups.max_rows);
}

}  // namespace stretto::cuda
