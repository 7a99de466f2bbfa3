#include "cuda/common/backward.hpp"

#include <algorithm>

#include "device/shared/backward_arguments.hpp"

namespace tileattn::cuda {
namespace {

using device::Batching;
using device::ceil_div;
using device::StatsTable;
using std::int64_t;

constexpr int64_t kLineBytes = 128;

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

device::DkvSplits dkv_splits(const ProblemShape& shape, const runtime::Gpu& gpu) {
  constexpr int64_t kFewestRows = 512;  // of Q, to be worth a split's own K, V, dK and dV
  if (shape.empty() || shape.seq_k == 0) return {};

  const int64_t group = shape.group();
  const int64_t most =
      std::clamp<int64_t>(group * shape.longest_q() / kFewestRows, 1, wanted_splits(shape, gpu));
  int64_t of_heads = std::min(most, group);
  while (group % of_heads != 0) --of_heads;
  const int64_t of_queries = most / of_heads;
  const auto rows =
      device::round_up<int64_t>(ceil_div(shape.longest_q(), of_queries), StatsTable::kSlotRows);
  return {.count = static_cast<int>(of_heads * of_queries),
          .query_heads = static_cast<int>(group / of_heads),
          .query_parts = device::Divisor(static_cast<int>(of_queries)),
          .part_rows = static_cast<int>(rows)};
}

Launch prepare(const BackwardWorkspace& workspace, const ProblemShape& shape,
               const TileGrid& slots) {
  using Arguments = device::PrepareBackwardArguments;
  // It looks at each query's keys only once, so one variant serves all masks.
  const device::Variant variant = device::with_any_window({.batching = shape.features.batching});
  const device::TileOrder order = slots.order(slots.heads);  // as the rows usually lie
  return {backward_kernel(kPrepare, {shape.element()}, variant, Arguments::kThreads, 0),
          [=](const runtime::Kernel& kernel, const Call& call) {
            const Arguments arguments{
                .problem = workspace.arguments(call),
                .d_lse = in_bytes<const char>(call.backward().d_lse, sizeof(float)),
                .order = order,
                .tiles = slots.tiles(),
                .counters = workspace.counters(call) + 1};
            kernel.launch(slots.tiles(), &arguments, call.stream, {.is_dependent = true});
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

Launch bias_gradient(const BackwardWorkspace& workspace, const ProblemShape& shape) {
  using Arguments = device::BiasGradientArguments;
  // It masks every tile and checks every column, so one variant serves all masks and widths.
  device::Variant variant = with_any_window(shape.variant());
  variant.slim_values = false;
  return {backward_kernel(kBiasGradient, {shape.element()}, variant, Arguments::kThreads,
                          Arguments::shared_bytes(shape.element())),
          [=](const runtime::Kernel& kernel, const Call& call) {
            const BackwardProblem& problem = call.backward();
            const auto& gradient = problem.d_bias;
            unsigned blocks = 1;  // which memory for the gradient keeps far below 2^31
            const auto axis = [&](int64_t size, int64_t stride) {
              const device::BiasAxis result{static_cast<int>(size),
                                            stride * size_of(gradient.dtype)};
              blocks *= result.splits();
              return result;
            };
            const Arguments arguments{
                workspace.arguments(call),
                axis(problem.batch, gradient.batch_stride),
                axis(problem.heads, gradient.head_stride),
                axis(ceil_div<int64_t>(problem.seq_q, Arguments::kTile), gradient.row_stride),
                axis(ceil_div<int64_t>(problem.seq_k, Arguments::kTile), gradient.key_stride),
                static_cast<char*>(gradient.data),
                gradient.dtype == DType::fp32};
            kernel.launch(blocks, &arguments, call.stream);
          }};
}

}  // namespace

BackwardWorkspace::BackwardWorkspace(const ProblemShape& shape, const runtime::Gpu& gpu,
                                     bool ends_with_sequence, int64_t scratch_bytes)
    : splits(dkv_splits(shape, gpu)),
      slots_(query_grid(shape, StatsTable::kSlotRows)),
      ends_with_sequence_(ends_with_sequence),
      split_rows_(splits.count == 1
                      ? 0
                      : shape.batch_axis() * shape.seq_k * shape.kv_heads * splits.count) {
  const int64_t records = int64_t{slots_.tiles()} * StatsTable::kSlotRecords;
  aligned_at_ = int64_t{kWorkspaceHeaderBytes} +
                split_rows_ * (shape.dim + shape.dim_v) * size_of(shape.dtype);
  stats_at_ = device::round_up((1 + records) * int64_t{sizeof(std::uint32_t)}, kLineBytes);
  rare_stats_at_ = stats_at_ + records * int64_t{sizeof(device::RowStats)};
  scratch_at_ = device::round_up(rare_stats_at_ + records * int64_t{sizeof(device::RareRowStats)},
                                 kLineBytes);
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
  const DType dtype = problem.dtype;
  const auto of_splits = [&](int64_t columns_before, int64_t dim) {
    const int64_t row = problem.kv_heads * splits.count * dim;
    return Rows<void>{
        call.workspace() + kWorkspaceHeaderBytes + split_rows_ * columns_before * size_of(dtype),
        problem.packed() ? 0 : problem.seq_k * row, row, dim};
  };
  return {.forward = call.arguments,
          .q = in_bytes(problem.q, dtype),
          .k = in_bytes(problem.k, dtype),
          .v = in_bytes(problem.v, dtype),
          .d_out = in_bytes(problem.d_out, dtype),
          .d_q = in_bytes(problem.d_q, dtype),
          .d_k = in_bytes(splits.count == 1 ? problem.d_k : of_splits(0, problem.dim), dtype),
          .d_v = in_bytes(splits.count == 1 ? problem.d_v : of_splits(problem.dim, problem.dim_v),
                          dtype),
          .splits = splits,
          .stats = {at(call, stats_at_), at(call, rare_stats_at_), slots_.heads, slots_.blocks,
                    ends_with_sequence_},
          .scale = static_cast<float>(problem.scale)};
}

void BackwardWorkspace::complete(Plan& plan) const {
  const ProblemShape& shape = plan.shape;
  if (!shape.empty()) {
    plan.workspace_bytes = aligned_at_ + kLineBytes + end_;
    plan.launches.insert(plan.launches.begin(), prepare(*this, shape, slots_));
  }
  const bool has_keys = std::min({shape.batch_axis(), shape.kv_heads, shape.seq_k}) > 0;
  const bool may_have_unused_keys = shape.empty() || shape.packed() || shape.has_key_range;
  if (has_keys && (may_have_unused_keys || splits.count > 1)) {
    plan.launches.push_back(finish_keys(*this, shape));
  }
  if (shape.wants_d_sinks) plan.launches.push_back(sink_gradient(*this, shape));
  if (shape.wants_d_bias) plan.launches.push_back(bias_gradient(*this, shape));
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
