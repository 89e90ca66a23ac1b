// A layer takes three launches: one routes, one runs every matmul, and one sums each row's results in its own order.
#include "backend/cuda/experts/experts.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <vector>

#include "backend/cuda/experts/route.h"
#include "backend/cuda/experts/sum.h"
#include "backend/cuda/matmul/repack.h"
#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr int kMaxNarrowGroupRows = std::end(kNarrowGroupRows)[-1];
constexpr int kPrefetchBytes = 10 << 20;    // About what memory can bring while a few rows are routed.
constexpr int kReservedSharedBytes = 1024;  // The driver takes this for each block.
constexpr int kLineCounters = 32;           // Counters that are busy at once lie in different lines of L2.

struct DeviceExperts final : ExpertBank {
  size_t bytes() const override { return gate_up.bytes + down.bytes; }

  int count = 0;
  PackedWeights gate_up;
  PackedWeights down;
};

PackedWeights repack_all(Queue& queue, std::span<const ExpertSource> experts, MatrixSource ExpertSource::*matrix) {
  std::vector<const MatrixSource*> sources;
  for (const ExpertSource& expert : experts) sources.push_back(&(expert.*matrix));
  return repack(queue, sources);
}

bool rounds_rows(const Device& device, const PackedMatrix& weights) {
  return device.fp8_activations && is_fp8(weights.packing);
}

bool holds_pairs(const Rows& out) {
  return out.width % 2 == 0 && out.stride % 2 == 0 &&
         reinterpret_cast<uintptr_t>(out.data) % (2 * element_bytes(out.element)) == 0;
}

MatmulParams plan_matmul(const PackedMatrix& weights, const Rows& x, const Rows& out) {
  STRETTO_CHECK(is_aligned_operand(x) && x.width == weights.inputs && out.width == weights.outputs);
  STRETTO_CHECK(static_cast<int64_t>(x.count) * x.stride <= UINT32_MAX);
  return {.weights = weights, .x = x, .out = out, .paired_out = holds_pairs(out)};
}

MatmulParams plan_matmul(const Matmul& op) {
  MatmulParams matmul = plan_matmul(packed(*op.weights), op.x, op.out);
  matmul.scale = op.scale;
  matmul.accumulate = op.accumulate;
  return matmul;
}

// Whether the shared MLP runs among the experts. A kernel decodes one packing, so a shared MLP in another runs on its
// own.
bool joins_experts(std::span<const Matmul> shared, const DeviceExperts& bank) {
  if (shared.empty()) return false;
  STRETTO_CHECK(shared.size() == 2 && shared[1].x.data == shared[0].out.data);
  return packed(*shared[0].weights).packing == bank.gate_up.matrix.packing &&
         packed(*shared[1].weights).packing == bank.down.matrix.packing;
}

// The limit on a group's rows. Each row of it takes room in every stage, so it is about twice an expert's mean load.
int choose_group_rows(const Device& device, const ExpertRows& routed) {
  const int mean = routed.rows * routed.top_k / routed.experts;
  const int wanted = std::min(routed.rows, std::max(kMaxNarrowGroupRows, 2 * mean));
  const auto least_holding = [&](std::span<const int> widths) {
    return *std::lower_bound(widths.begin(), widths.end() - 1, wanted);
  };
  if (!device.hopper) return least_holding(kSm80GroupRows);
  return wanted <= kMaxNarrowGroupRows ? least_holding(kNarrowGroupRows) : least_holding(kWideGroupRows);
}

ExpertsKernel choose_kernel(const Device& device, const PackedMatrix& bank, bool wide) {
  if (!device.hopper) return sm80_experts_kernel(bank.packing);
  if (rounds_rows(device, bank)) return sm90_fp8_experts_kernel(wide);
  if (is_affine(bank.packing) || bank.packing == Packing::kZeroPoint4)
    return sm90_affine_experts_kernel(bank.packing, wide);
  return sm90_float_experts_kernel(bank.packing, wide);
}

// A stage must hold the largest blocks of weights at every width up to the limit.
void lay_out_stage(const Device& device, const PackedMatrix& bank, ExpertsParams& params) {
  constexpr int kXRowBytes = kBlockColumns * 2;
  MatmulParams& layout = params.matmuls[0];
  int block_bytes = 0;
  for (const MatmulParams& matmul : params.matmuls) block_bytes = std::max(block_bytes, matmul.weights.block_bytes);
  const bool fp8 = rounds_rows(device, bank);
  if (device.hopper && (params.group_rows > kMaxNarrowGroupRows || fp8 || bank.packing == Packing::kBf16)) {
    layout.x_offset = round_up((fp8 ? kGroupBlocks : 1) * block_bytes, kSwizzleBytes);
    layout.stage_bytes = layout.x_offset + params.group_rows * kXRowBytes;
    return;
  }
  for (const int width : device.hopper ? std::span<const int>(kNarrowGroupRows) : kSm80GroupRows) {
    if (width > params.group_rows) break;
    const int bytes = narrow_stage_blocks(bank.packing, width) * (block_bytes + width * kXRowBytes);
    layout.x_offset = layout.stage_bytes = std::max(layout.stage_bytes, round_up(bytes, kSwizzleBytes));
  }
}

// `bank` is one of the experts' matrices in this launch. The grid must fit on the device all at once, since blocks wait
// for one another.
void launch(Queue& queue, const PackedMatrix& bank, ExpertsParams params) {
  const Device& device = queue.device();
  const bool wide = params.group_rows > kMaxNarrowGroupRows;
  lay_out_stage(device, bank, params);
  MatmulParams& layout = params.matmuls[0];
  const int board_bytes = static_cast<int>(sizeof(Board) + (params.routed.experts + 1) * sizeof(RunStart));
  const auto stages_in = [&](int room) { return (room - board_bytes) / (layout.stage_bytes + kStageBarrierBytes); };

  // Two blocks on an SM hide each other's pauses.
  const int half_sm = std::min(device.sm_shared_bytes / 2 - kReservedSharedBytes, device.shared_bytes);
  const bool paired = !wide && stages_in(half_sm) >= kMinStages;
  layout.stages = device.racecheck ? kMinStages : stages_in(paired ? half_sm : device.shared_bytes);
  STRETTO_CHECK(layout.stages >= kMinStages);
  layout.lanes_free = device.racecheck;
  params.board_offset = layout.stages * (layout.stage_bytes + kStageBarrierBytes);

  const PackedMatrix& up = params.matmuls[kSharedUp].weights;
  const PackedMatrix& down = params.matmuls[kSharedDown].weights;
  if (up.tiles > 0) {
    params.prefetched_blocks =
        std::min(up.tiles * up.blocks + down.tiles * down.blocks, kPrefetchBytes / up.block_bytes);
  }
  const ExpertsKernel kernel = choose_kernel(device, bank, wide);
  queue.launch("experts", kernel.function, device.sm_count * (paired ? 2 : 1), kernel.threads,
               params.board_offset + board_bytes, params);
}

void use_rounded(MatmulParams& matmul, const Fp8Rows& rounded) {
  matmul.x = rounded.codes;
  matmul.x_scales = rounded.scales;
}

// Gives each present matmul of `first` and the phase after it room for its rows in FP8, if it wants them so.
Roundings plan_roundings(const Device& device, Workspace& workspace, ExpertsParams& params, Phase first) {
  Roundings roundings;
  Rounding* next = roundings.data();
  for (MatmulParams& matmul : std::span(params.matmuls).subspan(first, 2)) {
    if (!rounds_rows(device, matmul.weights)) continue;
    *next = {matmul.x, take_fp8_rows(workspace, matmul.x)};
    use_rounded(matmul, next++->out);
  }
  return roundings;
}

// Up and down projections in different packings take a launch each.
void launch_apart(Queue& queue, Workspace& workspace, const ExpertsParams& params) {
  ExpertsParams up = params;
  ExpertsParams down = params;
  up.matmuls[kSharedDown] = up.matmuls[kExpertsDown] = down.matmuls[kSharedUp] = down.matmuls[kExpertsUp] = {};
  launch(queue, up.matmuls[kExpertsUp].weights, up);
  for (MatmulParams& matmul : down.matmuls) {
    if (rounds_rows(queue.device(), matmul.weights)) use_rounded(matmul, round_to_fp8(queue, workspace, matmul.x));
  }
  down.settled = true;
  ++down.claims;
  launch(queue, down.matmuls[kExpertsDown].weights, down);
}

}  // namespace

std::unique_ptr<ExpertBank> load_experts(Queue& queue, std::span<const ExpertSource> experts) {
  auto bank = std::make_unique<DeviceExperts>();
  bank->count = static_cast<int>(experts.size());
  bank->gate_up = repack_all(queue, experts, &ExpertSource::gate_up);
  bank->down = repack_all(queue, experts, &ExpertSource::down);
  return bank;
}

void mix_experts(Queue& queue, const Route& route, std::span<const Matmul> shared, const Experts& op) {
  const int rows = op.x.count;
  if (rows == 0) return;
  const auto& bank = static_cast<const DeviceExperts&>(*op.bank);
  STRETTO_CHECK(route.choices == op.choices && route.top_k == op.top_k && route.logits.count == rows &&
                route.logits.width == bank.count);
  const int choices = rows * op.top_k;
  const bool joins = joins_experts(shared, bank);
  if (!joins) {
    for (const Matmul& own : shared) matmul(queue, own);
  }

  Workspace workspace(queue);
  int* const counters = queue.expert_loads();
  ExpertsParams params{
      .routed = {op.choices, counters, workspace.take<int>(bank.count * rows), bank.count, rows, op.top_k}};
  params.group_rows = choose_group_rows(queue.device(), params.routed);
  params.shared_groups = joins ? ceil_div(rows, params.group_rows) : 0;
  params.claims = counters + round_up(bank.count, kLineCounters);
  params.finished = params.claims + kLineCounters;
  const int most_groups = params.shared_groups + std::min(choices, bank.count + choices / params.group_rows);
  const int counter_count = static_cast<int>(params.finished - counters) + most_groups;
  STRETTO_CHECK(counter_count <= kMaxExperts);

  const Rows inner = workspace.take_rows(choices, bank.gate_up.matrix.outputs, Element::kBf16);
  // The results make a round trip through memory. Beside rows in FP8, rounding them to BF16 costs next to nothing.
  const Element result_element = rounds_rows(queue.device(), bank.down.matrix) ? Element::kBf16 : Element::kF32;
  const Rows results = workspace.take_rows(choices, op.out.width, result_element);
  params.matmuls[kExpertsUp] = plan_matmul(bank.gate_up.matrix, op.x, inner);
  params.matmuls[kExpertsDown] = plan_matmul(bank.down.matrix, inner, results);
  if (joins) {
    params.matmuls[kSharedUp] = plan_matmul(shared[0]);
    params.matmuls[kSharedDown] = plan_matmul(shared[1]);
  }

  cuda::route(queue, route, params.routed, plan_roundings(queue.device(), workspace, params, kSharedUp));
  if (MatmulParams& up = params.matmuls[kExpertsUp]; up.x_scales != nullptr) {
    params.row_scales = up.x_scales;
    up.x_scales = params.run_scales = workspace.take<float>(choices);
  }
  if (bank.gate_up.matrix.packing == bank.down.matrix.packing) {
    plan_roundings(queue.device(), workspace, params, kSharedDown);  // The kernel does them itself.
    launch(queue, bank.down.matrix, params);
  } else {
    launch_apart(queue, workspace, params);
  }
  sum_experts(queue, {.choices = op.choices,
                      .top_k = op.top_k,
                      .results = results,
                      .out = op.out,
                      .accumulate = op.accumulate,
                      .counters = counters,
                      .counter_count = counter_count});
}

}  // namespace stretto::cuda
