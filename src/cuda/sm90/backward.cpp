// The Hopper backward pass: one fused kernel, or for wide heads one for dK and dV and one for dQ.
#include "cuda/common/backward.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/sm90/family.hpp"
#include "device/shared/hopper_backward_rules.hpp"

namespace tileattn::cuda::sm90 {
namespace {

namespace hopper = device::hopper;
using device::BackwardConfig;
using BackwardArguments = device::HopperBackwardArguments;
using std::int64_t;

constexpr KernelTemplate kFused{"hopper_backward", "sm90/backward.cuh",
                                "HopperBackward<BackwardConfig{$config}, $variant>"};
constexpr KernelTemplate kKeys{"hopper_backward_keys", "sm90/backward_keys.cuh",
                               "HopperBackwardKeys<BackwardConfig{$config}, $variant>"};
constexpr KernelTemplate kQueries{"hopper_backward_queries", "sm90/backward_queries.cuh",
                                  "HopperBackwardQueries<BackwardConfig{$config}, $variant>"};

/// How many KV heads run side by side in the fused kernel. A work tile must begin a little after
/// the one whose dQ it adds to, and the other heads' tiles fill that time. But the longer it is,
/// the more of Q, dO and dQ must stay in the L2.
int heads_side_by_side(const ProblemShape& shape, int splits, int all_heads, int sms) {
  constexpr double kElementsApart = 90 * 128;                            // of Q
  if (shape.lookback.value_or(shape.seq_k) < shape.seq_k / 2) return 1;  // the window staggers them
  auto queries = static_cast<double>(shape.longest_q());
  if (shape.packed()) queries /= 2;
  if (shape.features.causal) queries /= 2;
  const double tile_elements =
      std::max(queries, 1.0) * static_cast<double>(shape.group() * shape.d_head()) / splits;
  const auto wanted = static_cast<int>(
      std::min<double>(std::ceil(sms * kElementsApart / tile_elements), all_heads));
  return device::ceil_div(all_heads, all_heads / wanted);  // so that the last section is wide too
}

/// `counter` is the index of its tile scheduler's.
Launch persistent_launch(const KernelSpec& spec, const BackwardConfig& config,
                         const BackwardWorkspace& workspace, int tiles, device::TileOrder order,
                         int counter) {
  return {spec, [=](const runtime::Kernel& kernel, const Call& call) {
            const BackwardProblem& problem = call.backward();
            BackwardArguments arguments{};
            const TensorMaps maps{call, config.d_head};
            maps.like_q(arguments.q, problem.q, problem.dim, config.B_r);
            maps.like_k(arguments.k, problem.k, problem.dim, config.B_c);
            maps.like_k(arguments.v, problem.v, problem.dim_v, config.B_c);
            maps.like_q(arguments.d_out, problem.d_out, problem.dim_v, config.B_r);
            arguments.problem = workspace.arguments(call);
            arguments.order = order;
            arguments.tiles = tiles;
            arguments.tiles_taken = workspace.counters(call) + counter;

            // Only the fused kernel reads these.
            const int64_t row_bytes = config.d_head * int64_t{sizeof(float)};
            const int64_t head_bytes = problem.seq_q * row_bytes;
            arguments.contributions = workspace.counters(call) + 1;
            arguments.dq_sums = {workspace.scratch(call),
                                 problem.packed() ? 0 : problem.heads * head_bytes, head_bytes,
                                 row_bytes};
            arguments.is_ordered = problem.deterministic;
            kernel.launch(std::min(tiles, call.stream.gpu().sm_count), &arguments, call.stream,
                          {.is_dependent = true});
          }};
}

void add_fused_launch(Plan& plan, const runtime::Gpu& gpu) {
  const ProblemShape& shape = plan.shape;
  const BackwardConfig config = fused_config(shape);
  const int64_t dq_sums = shape.batch_axis() * shape.heads * shape.seq_q * config.d_head;
  const BackwardWorkspace workspace(
      shape, gpu, shape.packed(), shape.seq_k > config.B_c ? dq_sums * int64_t{sizeof(float)} : 0);
  const TileGrid grid = key_grid(shape, config.B_c, workspace.splits.count);
  const int heads =
      heads_side_by_side(shape, workspace.splits.count, grid.batch * grid.heads, gpu.sm_count);
  const KernelSpec spec =
      backward_kernel(kFused, config, shape.variant(),
                      (config.B_c / hopper::kWarpgroupRows + 1) * hopper::kWarpgroupThreads,
                      hopper::fused_shared_bytes(config, hopper::fused_kv_stages(config)));
  plan.launches = {persistent_launch(spec, config, workspace, grid.tiles(), grid.order(heads), 0)};
  workspace.complete(plan);
}

void add_wide_launches(Plan& plan, const runtime::Gpu& gpu) {
  constexpr int kThreads = 3 * hopper::kWarpgroupThreads;
  const ProblemShape& shape = plan.shape;
  const BackwardWorkspace workspace(shape, gpu, shape.packed());
  device::Variant variant = shape.variant();

  BackwardConfig config = keys_config(shape);
  TileGrid grid = key_grid(shape, config.B_c, workspace.splits.count);
  const int heads =
      variant.causal ? std::clamp(gpu.sm_count / grid.blocks, 1, grid.batch * grid.heads) : 1;
  plan.launches.push_back(persistent_launch(
      backward_kernel(kKeys, config, variant, kThreads, hopper::keys_shared_bytes(config, variant)),
      config, workspace, grid.tiles(), grid.order(heads), 0));

  variant.windowed |= shape.ragged();  // it walks the keys as the forward does
  config = queries_config(shape);
  grid = query_grid(shape, config.B_r);
  plan.launches.push_back(
      persistent_launch(backward_kernel(kQueries, config, variant, kThreads,
                                        hopper::queries_shared_bytes(config, variant)),
                        config, workspace, grid.tiles(), query_order(shape, grid, gpu), 1));
  workspace.complete(plan);
}

}  // namespace

void add_backward_launches(Plan& plan, const runtime::Gpu& gpu) {
  (plan.shape.d_head() <= hopper::kWidestFusedHead ? add_fused_launch : add_wide_launches)(plan,
                                                                                           gpu);
}

}  // namespace tileattn::cuda::sm90
