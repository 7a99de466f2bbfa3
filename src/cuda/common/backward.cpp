#include "cuda/common/backward.hpp"

#include <algorithm>
#include <array>

#include "cuda/common/partial_sums.hpp"
#include "device/shared/backward_arguments.hpp"

namespace tileattn::cuda {
namespace {

using device::Batching;
using device::ceil_div;
using device::StatsTable;
using std::int64_t;
using BiasAxes = std::array<device::BiasAxis, 4>;

constexpr KernelTemplate kPrepare{"prepare_backward", "common/prepare_backward.cuh",
                                  "PrepareBackward<BackwardConfig{$config}, $variant>"};
constexpr KernelTemplate kFinishKeys{"finish_key_gradients", "common/finish_key_gradients.cuh",
                                     "FinishKeyGradients<BackwardConfig{$config}, $variant>"};
constexpr KernelTemplate kSinkGradient{"sink_gradient", "common/sink_gradient.cuh",
                                       "SinkGradient<BackwardConfig{$config}, $variant>"};
constexpr KernelTemplate kBiasGradient{"bias_gradient", "common/bias_gradient.cuh",
                                       "BiasGradient<BackwardConfig{$config}, $variant>"};

/// How many splits would give each SM two tiles. Two half tiles would take as long as a whole one.
int wanted_splits(const ProblemShape& shape, const runtime::Gpu& gpu) {
  const int64_t tile_rows = shape.d_head() <= 128 ? 128 : 64;
  const int64_t blocks =
      shape.packed() ? shape.seq_k / tile_rows + 1 : shape.batch * ceil_div(shape.seq_k, tile_rows);
  const double full_tiles =
      static_cast<double>(blocks * shape.kv_heads) * (shape.is_triangular() ? 0.5 : 1);
  const auto splits = static_cast<int>(2 * gpu.sm_count / full_tiles);
  return splits > 2 ? splits : 1;
}

/// How many query heads can add to one dK and dV before the tensor cores' truncation outweighs a
/// rounding. The longest sequence of a batch must not change the bits of a batch-invariant one.
int64_t most_summed_heads(const ProblemShape& shape) {
  const bool may_list = shape.features.invariant ? shape.features.mask_mod : shape.wants_lists();
  if (may_list && shape.masks_by_head) return 1;  // or they would have to share a list
  if (shape.features.invariant) return shape.group();
  const int64_t most_rows = shape.dtype == DType::fp16 ? 1 << 17 : 1 << 20;
  const int64_t band = shape.features.causal ? shape.lookback.value_or(shape.seq_q) : shape.seq_q;
  // In a causal triangle a few near queries make up most of a key's gradient.
  const int64_t rows = std::min(shape.longest_q(), band) / (shape.is_triangular() ? 4 : 1);
  return std::max<int64_t>(most_rows / std::max<int64_t>(rows, 1), 1);
}

device::DkvSplits dkv_splits(const ProblemShape& shape, const runtime::Gpu& gpu) {
  constexpr int64_t kFewestRows = 512;  // of Q, to be worth a split's own K, V, dK and dV
  if (shape.empty() || shape.seq_k == 0) return {};

  const int64_t group = shape.group();
  // Their number depends on the batch, and shows in the bits.
  const int wanted = shape.features.invariant ? 1 : wanted_splits(shape, gpu);
  const int64_t most = std::clamp<int64_t>(group * shape.longest_q() / kFewestRows, 1, wanted);
  int64_t of_heads = std::min(most, group);
  while (group % of_heads != 0) --of_heads;
  const int64_t of_queries = shape.wants_lists() ? 1 : most / of_heads;  // a list is not cut
  const int64_t most_heads = most_summed_heads(shape);
  while (group % of_heads != 0 || group / of_heads > most_heads) ++of_heads;
  const auto rows =
      device::round_up<int64_t>(ceil_div(shape.longest_q(), of_queries), StatsTable::kSlotRows);
  // In fp32 their sum is rounded only once, which takes up to a third more time. With GQA they are
  // rounded, as FlashAttention-2 rounds the gradients of each query head.
  return {.count = static_cast<int>(of_heads * of_queries),
          .query_heads = static_cast<int>(group / of_heads),
          .query_parts = device::Divisor(static_cast<int>(of_queries)),
          .part_rows = static_cast<int>(rows),
          .are_fp32 = (of_queries > 1 && group == 1) || group > most_heads};
}

/// Without `sms`, each slot has a block. With them, so many blocks each fill an SM.
Launch prepare(const BackwardWorkspace& workspace, const ProblemShape& shape,
               device::TileOrder order, device::Range slots, int sms = 0) {
  using Arguments = device::PrepareBackwardArguments;
  // It looks at each query's keys only once, so one variant serves all masks.
  const device::Variant variant =
      device::with_any_window({.batching = shape.features.batching, .listed = shape.wants_lists()});
  const int warps = sms > 0 ? Arguments::kWarpsPerSm : Arguments::kSlotWarps;
  const int blocks = sms > 0 ? sms : slots.end - slots.begin;
  return {backward_kernel(kPrepare, {.element = shape.element(), .warps = warps}, variant,
                          32 * warps, 0),
          [=](const runtime::Kernel& kernel, const Call& call) {
            const Arguments arguments{
                .problem = workspace.arguments(call),
                .d_lse = in_bytes<const char>(call.backward().d_lse, sizeof(float)),
                .order = order,
                .slots = slots,
                .blocks = blocks,
                .counters = workspace.counters(call) + 1};
            kernel.launch(blocks, &arguments, call.stream, {.is_dependent = true});
          }};
}

/// Sums the splits, and zeroes the gradients of keys that belong to no sequence.
Launch finish_keys(const BackwardWorkspace& workspace, const ProblemShape& shape) {
  using Arguments = device::FinishKeyGradientsArguments;
  TileGrid grid = key_grid(shape, Arguments::kRows);
  grid.blocks = static_cast<int>(ceil_div<int64_t>(shape.seq_k, Arguments::kRows));  // not slots
  const device::Variant variant{.batching = shape.packed() ? Batching::packed : Batching::ranged};
  const int splits = shape.empty() ? 0 : workspace.splits.count;
  return {backward_kernel(kFinishKeys, {shape.element()}, variant, Arguments::kThreads, 0),
          [=](const runtime::Kernel& kernel, const Call& call) {
            const BackwardProblem& problem = call.backward();
            const Arguments arguments{.problem = workspace.arguments(call),
                                      .d_k = in_bytes(problem.d_k, problem.dtype),
                                      .d_v = in_bytes(problem.d_v, problem.dtype),
                                      .splits = splits,
                                      .order = grid.order(grid.heads)};
            kernel.launch(grid.tiles(), &arguments, call.stream);
          }};
}

Launch sink_gradient(const BackwardWorkspace& workspace, const ProblemShape& shape) {
  using Arguments = device::SinkGradientArguments;
  const int batch = shape.empty() ? 0 : static_cast<int>(shape.batch_axis());
  return {backward_kernel(kSinkGradient, {shape.element()}, {}, Arguments::kThreads,
                          Arguments::kSharedBytes),
          [=](const runtime::Kernel& kernel, const Call& call) {
            const auto& gradient = call.backward().d_sinks;
            const Arguments arguments{
                workspace.arguments(call).stats, batch, static_cast<char*>(gradient.data),
                gradient.head_stride * size_of(gradient.dtype), gradient.dtype == DType::fp32};
            kernel.launch(call.problem.heads, &arguments, call.stream);
          }};
}

/// A small bias has too few tiles to fill a GPU, so the axes that its gradient sums are split too.
BiasAxes split_bias_axes(const ProblemShape& shape, int sm_count) {
  using Arguments = device::BiasGradientArguments;
  constexpr int64_t kWaves = 3;        // so that the last, which is not full, matters little
  constexpr int64_t kFewestTiles = 2;  // to be worth a partial sum
  const std::array sizes{shape.batch, shape.heads, ceil_div<int64_t>(shape.seq_q, Arguments::kTile),
                         ceil_div<int64_t>(shape.seq_k, Arguments::kTile)};
  int64_t kept = 1;
  int64_t summed = 1;
  for (int axis = 0; axis < 4; ++axis) (shape.d_bias_sums[axis] ? summed : kept) *= sizes[axis];
  int64_t wanted =
      std::min(kWaves * Arguments::kMostCtasPerSm * sm_count / std::max<int64_t>(kept, 1),
               summed / kFewestTiles);
  BiasAxes axes{};
  for (int axis = 0; axis < 4; ++axis) {
    const bool is_summed = shape.d_bias_sums[axis];
    const int64_t splits =
        is_summed ? std::max<int64_t>(std::min(sizes[axis], wanted), 1) : sizes[axis];
    if (is_summed) wanted /= splits;
    axes[axis] = {static_cast<int>(sizes[axis]), static_cast<int>(splits), is_summed};
  }
  return axes;
}

PartialSums sums_of_splits(const ProblemShape& shape, const BiasAxes& axes) {
  const auto& [batch, heads, queries, keys] = axes;
  return {&BackwardProblem::d_bias,
          {batch.splits, heads.splits, queries.is_summed ? queries.splits : shape.seq_q,
           keys.is_summed ? keys.splits : shape.seq_k},
          shape.d_bias_sums};
}

Launch bias_gradient(const BackwardWorkspace& workspace, const ProblemShape& shape,
                     const BiasAxes& axes) {
  using Arguments = device::BiasGradientArguments;
  // It masks every tile and checks every column, so one variant serves all masks and widths.
  device::Variant variant = with_any_window(shape.variant());
  variant.slim_values = false;
  unsigned blocks = 1;  // which memory for the gradient keeps far below 2^31
  for (const device::BiasAxis& axis : axes) blocks *= axis.splits;
  const PartialSums sums = sums_of_splits(shape, axes);
  return {backward_kernel(kBiasGradient, {shape.element()}, variant, Arguments::kThreads,
                          Arguments::shared_bytes(shape.element())),
          [=](const runtime::Kernel& kernel, const Call& call) {
            const Arguments arguments{workspace.arguments(call),
                                      axes[0],
                                      axes[1],
                                      axes[2],
                                      axes[3],
                                      sums.target(call, workspace.scratch(call))};
            kernel.launch(blocks, &arguments, call.stream);
          }};
}

}  // namespace

BackwardWorkspace::BackwardWorkspace(const ProblemShape& shape, const runtime::Gpu& gpu,
                                     bool ends_with_sequence, int64_t scratch_bytes)
    : splits(dkv_splits(shape, gpu)),
      sm_count_(gpu.sm_count),
      slots_(query_grid(shape, StatsTable::kSlotRows)),
      ends_with_sequence_(ends_with_sequence),
      split_rows_(splits.count == 1
                      ? 0
                      : shape.batch_axis() * shape.seq_k * shape.kv_heads * splits.count) {
  const int64_t records = int64_t{slots_.tiles()} * StatsTable::kSlotRecords;
  aligned_at_ =
      int64_t{kWorkspaceHeaderBytes} + split_rows_ * (shape.dim + shape.dim_v) *
                                           size_of(splits.are_fp32 ? DType::fp32 : shape.dtype);
  stats_at_ = device::round_up<int64_t>((1 + records) * int64_t{sizeof(std::uint32_t)}, kLineBytes);
  rare_stats_at_ = stats_at_ + records * int64_t{sizeof(device::RowStats)};
  scratch_at_ = device::round_up<int64_t>(
      rare_stats_at_ + records * int64_t{sizeof(device::RareRowStats)}, kLineBytes);
  end_ = scratch_at_ + scratch_bytes;
}

char* BackwardWorkspace::at(const Call& call, int64_t offset) const {
  if (call.workspace() == nullptr) return nullptr;  // a call without queries has none
  char* const start = call.workspace() + aligned_at_;
  return start + -reinterpret_cast<std::uintptr_t>(start) % kLineBytes + offset;
}

std::uint32_t* BackwardWorkspace::counters(const Call& call) const {
  return reinterpret_cast<std::uint32_t*>(at(call, 0));
}

device::BackwardProblem BackwardWorkspace::arguments(const Call& call) const {
  const BackwardProblem& problem = call.backward();
  const DType dtype = splits.are_fp32 ? DType::fp32 : problem.dtype;
  const auto of_splits = [&](int64_t columns_before, int64_t dim) {
    const int64_t row = problem.kv_heads * splits.count * dim;
    return Rows<void>{
        call.workspace() + kWorkspaceHeaderBytes + split_rows_ * columns_before * size_of(dtype),
        problem.packed() ? 0 : problem.seq_k * row, row, dim};
  };
  device::BackwardProblem arguments = backward_arguments(call);
  if (splits.count > 1) {
    arguments.d_k = in_bytes(of_splits(0, problem.dim), dtype);
    arguments.d_v = in_bytes(of_splits(problem.dim, problem.dim_v), dtype);
  }
  arguments.splits = splits;
  arguments.stats = {at(call, stats_at_), at(call, rare_stats_at_), slots_.heads, slots_.blocks,
                     ends_with_sequence_};
  return arguments;
}

void BackwardWorkspace::complete(Plan& plan, int early_heads, int side_sms) const {
  const ProblemShape& shape = plan.shape;
  if (!shape.empty()) {
    plan.workspace_bytes = aligned_at_ + kLineBytes + end_;
    // A sequence's heads go side by side, as their rows usually lie.
    const device::TileOrder order = slots_.order(early_heads > 0 ? early_heads : slots_.heads);
    const int early_slots = early_heads > 0 ? early_heads * slots_.blocks : slots_.tiles();
    if (early_heads > 0) {
      plan.launches.insert(plan.launches.begin(),
                           prepare(*this, shape, order, {early_slots, slots_.tiles()}, side_sms));
    }
    plan.launches.insert(plan.launches.begin(), prepare(*this, shape, order, {0, early_slots}));
  }
  const bool has_keys = std::min({shape.batch_axis(), shape.kv_heads, shape.seq_k}) > 0;
  const bool may_have_unused_keys = shape.empty() || shape.packed() || shape.has_key_range;
  if (has_keys && (may_have_unused_keys || splits.count > 1)) {
    plan.launches.push_back(finish_keys(*this, shape));
  }
  if (shape.wants_d_sinks) plan.launches.push_back(sink_gradient(*this, shape));
  if (shape.wants_d_bias) add_bias_gradient(plan);
  if (shape.captured_entries > 0) add_captured_gradients(plan);
}

// The family is done with its scratch by now, so the partial sums take its place.
void BackwardWorkspace::add_bias_gradient(Plan& plan) const {
  const ProblemShape& shape = plan.shape;
  const BiasAxes axes = split_bias_axes(shape, sm_count_);
  const PartialSums sums = sums_of_splits(shape, axes);
  plan.workspace_bytes += std::max<int64_t>(sums.bytes() - (end_ - scratch_at_), 0);
  plan.launches.push_back(bias_gradient(*this, shape, axes));
  sums.add_final_sum(plan, sm_count_, [*this](const Call& call) { return scratch(call); });
}

device::BackwardProblem backward_arguments(const Call& call) {
  const BackwardProblem& problem = call.backward();
  const DType dtype = problem.dtype;
  return {.forward = call.arguments,
          .q = in_bytes(problem.q, dtype),
          .k = in_bytes(problem.k, dtype),
          .v = in_bytes(problem.v, dtype),
          .d_out = in_bytes(problem.d_out, dtype),
          .d_q = in_bytes(problem.d_q, dtype),
          .d_k = in_bytes(problem.d_k, dtype),
          .d_v = in_bytes(problem.d_v, dtype),
          .splits = {},
          .stats = {},
          .scale = static_cast<float>(problem.scale)};
}

KernelSpec backward_kernel(const KernelTemplate& kind, const device::BackwardConfig& config,
                           device::Variant variant, int threads, int shared_bytes) {
  return {.kind = &kind,
          .dtype = config.element == device::Element::fp16 ? DType::fp16 : DType::bf16,
          .tiles = {config.d_head, config.B_r, config.B_c, config.warps, config.stages,
                    config.v_stages, config.warp_rows},
          .variant = variant,
          .threads = threads,
          .shared_bytes = shared_bytes,
          .needs_l1 = shared_bytes == 0};
}

}  // namespace tileattn::cuda
