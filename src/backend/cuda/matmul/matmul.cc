// Chooses how a matmul is cut up. Only the splits along the inputs touch the arithmetic, and they are fixed at load.
#include "backend/cuda/matmul/matmul.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <array>
#include <limits>
#include <span>
#include <tuple>
#include <vector>

#include "backend/cuda/matmul/few_rows.h"
#include "backend/cuda/matmul/kernel.h"
#include "backend/cuda/matmul/repack.h"
#include "backend/cuda/ops/norm.h"
#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr int kMinSplitBlocks = 8;
constexpr int kShortSplitBlocks = 22;

// Every block of the kernel for few rows fetches them before it starts, which costs more than it saves beyond these.
constexpr int kMaxFewRows = 2;
constexpr int kMaxResidentBytes = 36 << 10;
constexpr int kFewRowsLoneBytes = 208 << 10;  // Its shared memory, chosen as above.
constexpr int kFewRowsFourBitBytes = 140 << 10;
constexpr int kFewRowsPairedBytes = 110 << 10;
constexpr int kPrefetchBytes =
    4 << 20;  // About what memory brings between two launches. More delays the first one's end.

// Shared memory for a narrow tile on sm_90. Blocks that start early go wherever there is room, so a block that should
// have its SM to itself takes over half. With 4 bits, that leaves enough for attention to start beside it.
constexpr int kLoneSharedBytes = 186 << 10;
constexpr int kFourBitLoneSharedBytes = 120 << 10;
constexpr int kPairedSharedBytes = 100 << 10;

struct Tiling {
  Kernels kernels = Kernels::kSm80;
  int tile_rows = 0;
  int k_parts = 1;
  bool stream_k = false;
};

Kernels choose_kernels(const Device& device, const PackedMatrix& weights, bool may_round_rows = true) {
  if (!device.hopper) return Kernels::kSm80;
  return may_round_rows && device.fp8_activations && is_fp8(weights.packing) ? Kernels::kSm90Fp8 : Kernels::kSm90;
}

std::span<const int> tile_row_choices(Kernels kernels) {
  if (kernels == Kernels::kSm80) return kSm80TileRows;
  if (kernels == Kernels::kSm90) return kSm90TileRows;
  return kFp8TileRows;
}

// A rough count of cycles, good enough to rank tilings. Over every tiling of six matrices in BF16 and FP8 on Hopper,
// the choice is within about 2% of the best on average.
double estimate_cycles(const Device& device, const PackedMatrix& weights, int rows, Tiling tiling) {
  constexpr double kL2BytesPerCycle = 40;  // This and the next are for one SM, when all are busy.
  constexpr double kMemoryBytesPerCycle = 13;
  constexpr double kMeetingCycles = 1000;
  const int tile_rows = tiling.tile_rows;
  const int row_tiles = ceil_div(rows, tile_rows);
  const int parts = tiling.k_parts;
  const int items = weights.tiles * row_tiles * parts;
  const int waves = ceil_div(items, device.sm_count);
  const bool hopper = tiling.kernels != Kernels::kSm80;
  const bool fp8 = tiling.kernels == Kernels::kSm90Fp8;

  // What the tensor cores take for one block of weights. Few rows wait for its decoding or for latency instead. Beyond
  // one tile's worth of rows, wider tiles are measured to gain more.
  const int pause = rows > std::end(kSm90TileRows)[-1] ? 200 : 100;
  const double arithmetic = !hopper ? 7 * std::max(tile_rows, 32) + 150
                            : fp8   ? 2.5 * tile_rows + 100
                                    : 4 * std::max(tile_rows, 64) + pause;
  const double bytes = weights.block_bytes + tile_rows * kBlockColumns * (fp8 ? 1 : 2);
  // With few rows the stages are filled ahead of time, and what counts is how many SMs share the work.
  const bool streams = hopper && is_wide(rows);
  const double busy_share = streams ? static_cast<double>(items) / waves / device.sm_count : 1;
  const double block = std::max(arithmetic, bytes * busy_share / kL2BytesPerCycle);
  // Where memory sets the pace, one tile of rows is measured to be a little faster than several.
  const double read_bytes = weights.tiles * weights.block_bytes * (row_tiles > 1 ? 1.05 : 1);
  const double reading = streams ? read_bytes / kMemoryBytesPerCycle / device.sm_count : 0;

  const double transfer = 2 * sizeof(float) * kTileRows * std::min(rows, tile_rows) / kL2BytesPerCycle;
  const double saved_share = 1 - 1.0 * held_rows(tiling.kernels, weights.packing, tile_rows) / tile_rows;
  const int later_splits = weights.splits / parts - 1;
  const double saves = (parts > 1) + saved_share * later_splits;
  if (tiling.stream_k) {
    const int lengths = count_lengths(weights);
    const double share = 1.0 * ceil_div(items * lengths, device.sm_count) / lengths;
    return weights.blocks * std::max(share * std::max(arithmetic, bytes / kL2BytesPerCycle), reading) +
           share * ((2 * saves + 1) * transfer + saves * kMeetingCycles) + 2 * transfer + kMeetingCycles;
  }
  const double ending = (2 * saves + 1) * transfer + saves * kMeetingCycles;
  return weights.blocks * std::max(waves * block / parts, reading) + waves * ending;
}

// Blocks that wait for each other must all be on the device at once.
bool can_run(const Device& device, const PackedMatrix& weights, int rows, Tiling tiling) {
  const int tile_rows = tiling.tile_rows;
  const int items = weights.tiles * ceil_div(rows, tile_rows);
  const auto fits_mail = [&](int tiles) { return tiles * kTileRows * tile_rows <= kCounters; };
  if (tiling.stream_k) {
    // Within a split, these sums are in units of a scale that the next block would not know.
    const bool scaled = tiling.kernels == Kernels::kSm90 && scales_sums(weights.packing) && weights.splits == 1;
    // After many waves of FP8 arithmetic, evening out the last one is measured to cost more than it saves.
    const bool many_waves = tiling.kernels == Kernels::kSm90Fp8 && items > 12 * device.sm_count;
    return tiling.kernels != Kernels::kSm80 && is_wide(tile_rows) && !scaled && !many_waves &&
           items > device.sm_count && items % device.sm_count != 0 && fits_mail(device.sm_count);
  }
  if (tiling.k_parts == 1) return true;
  const bool whole_parts =
      weights.splits == tiling.k_parts || (weights.splits == 2 * tiling.k_parts && is_wide(tile_rows));
  return whole_parts && tile_rows <= kMaxSplitKRows && items * tiling.k_parts <= device.sm_count &&
         fits_mail(items * weights.splits);
}

// The widths in between are for saving padding. Many rows have little of it, and run faster on the round widths.
int most_rows_for(Kernels kernels, int tile_rows) {
  if (tile_rows % 64 == 0) return std::numeric_limits<int>::max();
  return kernels == Kernels::kSm90Fp8 || tile_rows >= 160 ? 1152 : 768;
}

Tiling choose_tiling(const Device& device, Kernels kernels, const PackedMatrix& weights, int rows) {
  Tiling best;
  double best_cycles = std::numeric_limits<double>::infinity();
  const auto consider = [&](Tiling tiling) {
    if (!can_run(device, weights, rows, tiling)) return;
    const double cycles = estimate_cycles(device, weights, rows, tiling);
    if (cycles >= best_cycles) return;
    best = tiling;
    best_cycles = cycles;
  };
  // On Hopper, several tiles of 32 rows pay only for a matrix as small as a router.
  const int least_rows = std::min(rows, kernels == Kernels::kSm80 || weights.tiles < 16 ? 32 : 64);
  for (const int tile_rows : tile_row_choices(kernels)) {
    if (tile_rows < least_rows || rows > most_rows_for(kernels, tile_rows)) continue;
    for (int k_parts = 1; k_parts <= weights.splits; ++k_parts) consider({kernels, tile_rows, k_parts});
    consider({kernels, tile_rows, 1, /*stream_k=*/true});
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
  thread_local std::array<Known, 32> known{};
  thread_local size_t oldest = 0;
  const decltype(Known::key) key{x.data, x.count, x.width, x.stride, box_rows};
  if (const auto* found = std::ranges::find(known, key, &Known::key); found != known.end()) return found->map;
  return (known[oldest++ % known.size()] = {key, encode_map(x, box_rows)}).map;
}

void lay_out_stage(MatmulParams& matmul, int weight_blocks, int x_rows) {
  matmul.x_offset = round_up(weight_blocks * matmul.weights.block_bytes, kSwizzleBytes);
  matmul.stage_bytes = matmul.x_offset + x_rows * kBlockColumns * 2;
}

int own_share_bytes(int tile_rows) {
  return keeps_own_share(tile_rows) ? max_share_rows(tile_rows) * kTileRows * static_cast<int>(sizeof(float)) : 0;
}

// Returns a grid that spreads the items evenly over at most `most_blocks`, and finds room for its partial sums.
int plan_grid(Queue& queue, Workspace& workspace, MatmulParams& matmul, Tiling tiling, int most_blocks) {
  const int items = count_items(matmul);
  const int most_clusters = most_blocks >> matmul.cluster_shift;
  const int clusters = tiling.stream_k ? most_clusters : ceil_div(items, ceil_div(items, most_clusters));
  const int grid = clusters << matmul.cluster_shift;
  matmul.dealt_items = tiling.stream_k ? (items / clusters - 1) * clusters : items;
  matmul.mail = reinterpret_cast<float*>(queue.counters());
  if (matmul.weights.splits > matmul.k_parts &&
      held_rows(tiling.kernels, matmul.weights.packing, tiling.tile_rows) < tiling.tile_rows) {
    matmul.partials = workspace.take<float>(grid * kTileRows * tiling.tile_rows);
  }
  return grid;
}

void launch_sm80(Queue& queue, const char* name, MatmulParams& matmul, Tiling tiling) {
  constexpr int kReservedSharedBytes = 1024;  // The driver takes this for each block.
  constexpr int kMaxStages = 6;
  const int tile_rows = tiling.tile_rows;
  const Device& device = queue.device();
  const int stage_blocks = sm80_stage_blocks(matmul.weights.packing, tile_rows);
  lay_out_stage(matmul, stage_blocks, stage_blocks * tile_rows);
  const int half_sm = std::min(device.sm_shared_bytes / 2 - kReservedSharedBytes, device.shared_bytes);
  const int stage_room = matmul.stage_bytes + kStageBarrierBytes;
  const bool paired =
      tile_rows <= kMaxSm80PairedRows && count_items(matmul) > device.sm_count && kMinStages * stage_room <= half_sm;
  const int room = paired ? half_sm : device.shared_bytes;
  matmul.stages = device.racecheck ? kMinStages : std::min(room / stage_room, kMaxStages);
  STRETTO_CHECK(matmul.stages >= kMinStages);
  matmul.lanes_free = device.racecheck;
  int shared_bytes = matmul.stages * stage_room;
  if (matmul.k_parts > 1 && shared_bytes + own_share_bytes(tile_rows) <= room) {
    matmul.share_offset = shared_bytes;
    shared_bytes += own_share_bytes(tile_rows);
  }
  Workspace workspace(queue);
  const int grid = plan_grid(queue, workspace, matmul, tiling, device.sm_count * (paired ? 2 : 1));
  const auto kernel = sm80_matmul_kernel(matmul.weights.packing, tile_rows);
  queue.launch(name, kernel.function, grid, kernel.threads, shared_bytes, matmul);
}

// Gives a split-K matmul an inbox behind its ring, if that pays. Returns the shared memory that the two take. Clusters
// of more than two blocks cannot fill every SM, so they are for small grids.
int plan_inbox(const Device& device, MatmulParams& matmul, Tiling tiling, int ring_end) {
  constexpr int kStaticSharedBytes = 1024;  // At most.
  const int parts = matmul.k_parts;
  const int rows = parts * round_up(ceil_div(tiling.tile_rows, parts), 8);
  const int end = ring_end + kInboxBarrierBytes + rows * kTileRows * static_cast<int>(sizeof(float));
  if (parts == 1 || !may_use_inbox(tiling.kernels, tiling.tile_rows) || device.racecheck ||
      (parts > 2 && 2 * count_items(matmul) > device.sm_count) || end + kStaticSharedBytes > device.shared_bytes) {
    return ring_end;
  }
  matmul.inbox_offset = ring_end;
  return end;
}

int count_cluster_blocks(const MatmulParams& matmul) {
  return matmul.inbox_offset > 0 ? matmul.k_parts : 1 << matmul.cluster_shift;
}

// A cluster's blocks wait for each other at every stage, which costs more than it saves with fewer rows.
bool runs_in_clusters(const Device& device, const MatmulParams& matmul, Tiling tiling) {
  constexpr int kMaxUnclusteredRows = 1024;
  return matmul.x.count > kMaxUnclusteredRows && is_wide(tiling.tile_rows) && tiling.k_parts == 1 &&
         matmul.weights.tiles % 2 == 0 && !device.racecheck;
}

void launch_sm90(Queue& queue, const char* name, MatmulParams& matmul, Tiling tiling) {
  const int tile_rows = tiling.tile_rows;
  const bool fp8 = tiling.kernels == Kernels::kSm90Fp8;
  const Device& device = queue.device();
  const Packing packing = matmul.weights.packing;
  Workspace workspace(queue);
  if (fp8) {
    const Fp8Rows rounded = round_to_fp8(queue, workspace, matmul.x);
    matmul.x = rounded.codes;
    matmul.x_scales = rounded.scales;
  }
  const int stage_blocks = fp8 ? kGroupBlocks : 1;
  lay_out_stage(matmul, stage_blocks, tile_rows);

  const bool narrow = !is_wide(tile_rows);
  // Two blocks on an SM hide each other's pauses for decoding 4-bit codes.
  const bool four_bits = code_bits(packing) == 4;
  const bool paired = tile_rows <= kMaxPairedRows && four_bits && count_items(matmul) > device.sm_count;
  const int lone_room = four_bits ? kFourBitLoneSharedBytes : kLoneSharedBytes;
  const int ring_room = paired ? kPairedSharedBytes : narrow ? lone_room : device.shared_bytes;
  matmul.stages = device.racecheck ? kMinStages : ring_room / (matmul.stage_bytes + kStageBarrierBytes);
  matmul.share_offset = matmul.stages * (matmul.stage_bytes + kStageBarrierBytes);
  matmul.reads_once = narrow && matmul.row_tiles == 1;
  matmul.lanes_free = device.racecheck;
  matmul.cluster_shift = runs_in_clusters(device, matmul, tiling) ? 1 : 0;
  const int grid = plan_grid(queue, workspace, matmul, tiling, device.sm_count * (paired ? 2 : 1));
  const Sm90Kernel kernel = fp8 ? sm90_fp8_kernel(tile_rows)
                            : is_affine(packing) || packing == Packing::kZeroPoint4
                                ? sm90_affine_kernel(packing, tile_rows)
                                : sm90_float_kernel(packing, tile_rows);
  RowMaps maps{};
  if (matmul.x.count >= tile_rows) maps.whole = map_rows(matmul.x, tile_rows);
  if (const int rest = matmul.x.count % tile_rows; rest > 0) maps.last = map_rows(matmul.x, rest);
  // A block with an inbox keeps no share of its own, so the two start at one place.
  const int shared_bytes = std::max(plan_inbox(device, matmul, tiling, matmul.share_offset),
                                    matmul.share_offset + own_share_bytes(tile_rows));
  queue.launch_clusters(count_cluster_blocks(matmul), name, kernel.function, grid, kernel.threads, shared_bytes, matmul,
                        maps);
}

// Launches the kernel that keeps x in shared memory, if it suits this matmul.
bool launch_few_rows(Queue& queue, const char* name, MatmulParams matmul) {
  const Device& device = queue.device();
  const PackedMatrix& weights = matmul.weights;
  if (matmul.x.count > kMaxFewRows || weights.splits > matmul.k_parts) return false;
  // 16 bytes between rows spread them over the banks.
  const int split_groups = ceil_div(weights.blocks, kGroupBlocks * weights.splits);
  FewRowsParams few{.row_bytes = split_groups * kGroupColumns * 2 + 16};
  few.ring_offset = round_up(matmul.x.count * few.row_bytes, 128);
  if (few.ring_offset > kMaxResidentBytes) return false;
  few.norm = take_last_norm(queue, matmul.x, matmul.out).value_or(Norm{});

  const bool four_bits = code_bits(weights.packing) == 4;
  const bool paired = four_bits && count_items(matmul) > device.sm_count;
  const int room = paired ? kFewRowsPairedBytes : four_bits ? kFewRowsFourBitBytes : kFewRowsLoneBytes;
  matmul.stage_bytes = few_rows_stage_blocks(weights.packing) * weights.block_bytes;
  matmul.stages = device.racecheck ? kMinStages : (room - few.ring_offset) / (matmul.stage_bytes + kStageBarrierBytes);
  matmul.reads_once = true;
  matmul.lanes_free = device.racecheck;
  Workspace workspace(queue);
  const Tiling tiling{Kernels::kSm90, kFewTileRows, matmul.k_parts};
  const int grid = plan_grid(queue, workspace, matmul, tiling, device.sm_count * (paired ? 2 : 1));
  const auto kernel = few_rows_kernel(weights.packing);
  // Across more than one other launch a prefetch would come too early, and hold up those launches' own reads.
  // A matmul with few blocks would be slow to ask for so much.
  const auto can_prefetch = [&](const Launch& launch) {
    return launch.kernel == reinterpret_cast<const void*>(kernel.function) && launch.grid.x >= 32;
  };
  const std::span earlier(queue.recorded().launches());
  const bool follows_closely = std::ranges::any_of(earlier.last(std::min<size_t>(earlier.size(), 2)), can_prefetch);
  const int ring_end = few.ring_offset + matmul.stages * (matmul.stage_bytes + kStageBarrierBytes);
  const int shared_bytes = plan_inbox(device, matmul, tiling, ring_end);
  queue.launch_clusters(count_cluster_blocks(matmul), name, kernel.function, grid, kernel.threads, shared_bytes, matmul,
                        few);

  if (follows_closely) {
    const int shortest_split = split_start(weights.blocks, weights.splits, 1);
    const int depth = std::min(kPrefetchBytes / (grid * weights.block_bytes), shortest_split - 1);
    queue.recorded().fill_blank(
        WeightPrefetch{weights.data, grid, depth, weights.splits, weights.blocks, weights.block_bytes});
  }
  queue.recorded().leave_blank(offsetof(FewRowsParams, next));
  return true;
}

void launch_matmul(Queue& queue, const char* name, MatmulParams matmul, Tiling tiling) {
  const PackedMatrix& weights = matmul.weights;
  const Rows& out = matmul.out;
  STRETTO_CHECK(is_aligned_operand(matmul.x) && matmul.x.width == weights.inputs && out.width == weights.outputs);
  STRETTO_CHECK(!matmul.accumulate || out.element == Element::kF32);
  matmul.k_parts = tiling.k_parts;
  for (int split = 0; split <= weights.splits; ++split) {
    matmul.split_starts[split] = split_start(weights.blocks, weights.splits, split);
  }
  matmul.paired_out = (!weights.gated || out.element == Element::kBf16) && out.width % 2 == 0 && out.stride % 2 == 0 &&
                      reinterpret_cast<uintptr_t>(out.data) % (2 * element_bytes(out.element)) == 0;
  if (tiling.kernels == Kernels::kSm80) return launch_sm80(queue, name, matmul, tiling);
  if (tiling.kernels == Kernels::kSm90 && launch_few_rows(queue, name, matmul)) return;
  launch_sm90(queue, name, matmul, tiling);
}

void multiply_sections(Queue& queue, const Matmul& op, bool is_head) {
  if (op.x.count == 0) return;
  STRETTO_CHECK(op.out.width == op.weights->outputs());
  int first_output = 0;
  for (const PackedWeights& section : static_cast<const DeviceMatrix&>(*op.weights).sections()) {
    const PackedMatrix& weights = section.matrix;
    const Kernels kernels = choose_kernels(queue.device(), weights, /*may_round_rows=*/!is_head);
    const Tiling tiling = choose_tiling(queue.device(), kernels, weights, op.x.count);
    launch_matmul(queue,
                  is_head         ? "head matmul"
                  : weights.gated ? "gated matmul"
                                  : "matmul",
                  {.weights = weights,
                   .x = op.x,
                   .out = op.out.columns(first_output, weights.outputs),
                   .row_tiles = ceil_div(op.x.count, tiling.tile_rows),
                   .scale = op.scale,
                   .accumulate = op.accumulate},
                  tiling);
    first_output += weights.outputs;
  }
}

// PackedMatrix::splits for a new matrix: enough for a single row to keep the whole device reading.
int choose_splits(const Device& device, const PackedMatrix& weights) {
  // FP8 arithmetic decodes nothing, so half of the SMs read nearly as fast as all, and fewer splits suit many rows.
  int filling = device.sm_count / weights.tiles;
  if (choose_kernels(device, weights) == Kernels::kSm90Fp8 && filling > 2) filling = std::max(filling / 2, 2);
  const int worthwhile = std::max(filling / 2, ceil_div(weights.blocks, kShortSplitBlocks));
  const int wanted = std::min({filling, worthwhile, weights.blocks / kMinSplitBlocks});
  // BF16 waits for memory alone, so it gains from the SMs that one split fewer would leave idle.
  if (weights.packing == Packing::kBf16 && filling == kMaxSplits && wanted == kMaxSplits - 1) return kMaxSplits;
  // One split fewer is worth it if two tiles of rows can then use split-K.
  return std::clamp(wanted, 1, filling / 2 == kMaxSplits - 1 ? kMaxSplits - 1 : kMaxSplits);
}

// Cuts a source wherever its packing changes. A gate's rows alternate with its values', so a gated one stays whole.
std::vector<MatrixSource> cut_into_sections(const MatrixSource& source) {
  if (!source.gate_parts.empty()) return {source};
  std::vector<MatrixSource> sections;
  for (const WeightView& part : source.parts) {
    if (sections.empty() || packing_of(sections.back().parts.back()) != packing_of(part)) sections.emplace_back();
    sections.back().parts.push_back(part);
  }
  return sections;
}

}  // namespace

bool is_aligned_operand(const Rows& x) {
  return x.element == Element::kBf16 && reinterpret_cast<uintptr_t>(x.data) % 16 == 0 && x.stride % 8 == 0;
}

std::unique_ptr<Matrix> load_matrix(Queue& queue, const MatrixSource& source) {
  STRETTO_CHECK(!source.parts.empty());
  std::vector<PackedWeights> sections;
  int outputs = 0;
  for (const MatrixSource& section : cut_into_sections(source)) {
    const MatrixSource* const sources[] = {&section};
    PackedMatrix& matrix = sections.emplace_back(repack(queue, sources)).matrix;
    matrix.splits = choose_splits(queue.device(), matrix);
    outputs += matrix.outputs;
  }
  return std::make_unique<DeviceMatrix>(outputs, std::move(sections));
}

const PackedMatrix& packed(const Matrix& matrix) {
  const std::vector<PackedWeights>& sections = static_cast<const DeviceMatrix&>(matrix).sections();
  STRETTO_CHECK(sections.size() == 1);
  return sections.front().matrix;
}

void matmul(Queue& queue, const Matmul& op) { multiply_sections(queue, op, /*is_head=*/false); }

void head_matmul(Queue& queue, const Matmul& op) { multiply_sections(queue, op, /*is_head=*/true); }

}  // namespace stretto::cuda
