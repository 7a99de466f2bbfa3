// The Hopper backward pass: one fused kernel; above 128 columns one for dK and dV and one for dQ;
// and above 256 one for each gradient.
#include "cuda/common/backward.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/common/block_lists.hpp"
#include "cuda/common/cost.hpp"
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
constexpr KernelTemplate kWideKeys{
    "hopper_wide_backward", "sm90/wide/backward.cuh",
    "HopperWideBackwardKeys<BackwardConfig{$config}, $variant, false>", "keys_"};
constexpr KernelTemplate kWideValues{
    "hopper_wide_backward", "sm90/wide/backward.cuh",
    "HopperWideBackwardKeys<BackwardConfig{$config}, $variant, true>", "values_"};
constexpr KernelTemplate kWideQueries{
    "hopper_wide_backward", "sm90/wide/backward.cuh",
    "HopperWideBackwardQueries<BackwardConfig{$config}, $variant>", "queries_"};

/// Ragged blocks of keys end with their sequence, and dense ones begin with it. A neighbour's
/// padding must not change the blocks in which a batch-invariant dQ is summed.
device::Variant variant_for(const ProblemShape& shape) {
  device::Variant variant = shape.variant();
  if (shape.features.invariant && !shape.ragged()) variant.batching = device::Batching::ranged;
  variant.listed = shape.wants_lists();
  return variant;
}

ListedTiles listed_tiles(const BackwardConfig& config, device::Variant variant, bool keeps_keys) {
  return {.B_r = config.B_r,
          .B_c = config.B_c,
          .alignment = device::Alignment::of_hopper_backward(variant, keeps_keys),
          .keeps_keys = keeps_keys};
}

/// So many run at once in any order. Under a causal mask their long tiles had better all go first.
int heads_in_a_round(const ProblemShape& shape, const TileGrid& grid, int sms) {
  return shape.features.causal ? std::clamp(sms / grid.blocks, 1, grid.batch * grid.heads) : 1;
}

/// How many KV heads run side by side in the fused kernel. A work tile must begin a little after
/// the one whose dQ it adds to, and the other heads' tiles fill that time. But the longer it is,
/// the more of Q, dO and dQ must stay in the L2.
int heads_side_by_side(const ProblemShape& shape, int splits, const TileGrid& grid, int sms) {
  constexpr double kElementsApart = 90 * 128;                            // of Q
  if (shape.lookback.value_or(shape.seq_k) < shape.seq_k / 2) return 1;  // the window staggers them
  auto queries = static_cast<double>(shape.longest_q());
  if (shape.packed()) queries /= 2;
  if (shape.features.causal) queries /= 2;
  const double tile_elements =
      std::max(queries, 1.0) * static_cast<double>(shape.group() * shape.d_head()) / splits;
  const double wanted =
      std::min<double>(std::ceil(sms * kElementsApart / tile_elements), grid.batch * grid.heads);
  return std::max(static_cast<int>(wanted),
                  shape.packed() ? 1 : heads_in_a_round(shape, grid, sms));
}

/// Only the GPU knows how long the tiles of a list are, and so how far apart they must begin. So as
/// many heads run side by side as the L2 holds, and a few more if each tile must wait for its turn.
int listed_heads_side_by_side(const ProblemShape& shape, const TileGrid& grid,
                              const runtime::Gpu& gpu) {
  constexpr int64_t kFewestOrdered = 4;
  const int64_t row_bytes = shape.d_head() * (2 * size_of(shape.dtype) + device::kFloatBytes);
  const int64_t held = gpu.l2_bytes / (shape.seq_q * row_bytes * shape.heads / grid.heads + 1);
  return static_cast<int>(
      std::min<int64_t>(std::max<int64_t>(held, shape.is_deterministic ? kFewestOrdered : 1),
                        grid.batch * grid.heads));
}

/// prepare_backward is bound by memory, so that a few SMs do it at a fraction of the cost of all.
/// Only the heads of the first tiles are therefore prepared beforehand, and the others meanwhile.
struct Overlap {
  int early_heads = 0;  ///< of queries; 0 if there is no overlap
  int early_tiles = 0;
  int side_sms = 0;
};

/// For a kernel that keeps keys, and has `section_heads` of its `grid` side by side.
Overlap choose_overlap(const ProblemShape& shape, const TileGrid& grid, int section_heads,
                       const runtime::Gpu& gpu) {
  // Measured on an H100. Times are in microseconds.
  constexpr double kBytesPerSm = 40e3;
  constexpr double kBytesPerSmAmongAll = 23e3;
  constexpr double kFlopsPerSm = 4.6e6;
  constexpr double kLaunch = 5;
  const int side_sms = gpu.sm_count / 3;
  // Only the GPU knows how long the tiles of a list take.
  if (grid.heads != shape.kv_heads || side_sms == 0 || shape.wants_lists()) return {};

  const auto rows = static_cast<double>(shape.batch_axis() * shape.heads * shape.seq_q);
  const double bytes = rows * static_cast<double>(prepared_bytes(shape));
  double keys =
      static_cast<double>(shape.seq_k) / (shape.packed() ? static_cast<double>(shape.batch) : 1);
  if (shape.features.causal)
    keys = std::min(keys / 2, static_cast<double>(shape.lookback.value_or(shape.seq_k))) + 128;
  const double main_sm_time = 10 * rows * keys * shape.d_head() / kFlopsPerSm;
  // Of all tiles, those that begin while the other SMs prepare, and a round more.
  const double meanwhile =
      bytes / kBytesPerSm / side_sms * (gpu.sm_count - side_sms) / main_sm_time;
  const double wanted =
      meanwhile / (1 + meanwhile) + static_cast<double>(gpu.sm_count) / grid.tiles();
  const int all_heads = grid.batch * grid.heads;
  const double heads = std::ceil(wanted * all_heads / section_heads) * section_heads;
  const double saving =
      (1 - heads / all_heads) * bytes * (1 / kBytesPerSmAmongAll - 1 / kBytesPerSm) / gpu.sm_count;
  const int before_last = all_heads - section_heads;
  if (heads > before_last || saving < kLaunch) return {};
  return {static_cast<int>(heads) * static_cast<int>(shape.group()),
          static_cast<int>(heads) * grid.blocks, side_sms};
}

/// `counter` is the index of its tile scheduler's.
Launch persistent_launch(const KernelSpec& spec, const BackwardConfig& config,
                         const BackwardWorkspace& workspace, int tiles, device::TileOrder order,
                         int counter, int early_tiles) {
  const bool is_ragged = spec.variant.batching != device::Batching::dense;
  return {spec, [=](const runtime::Kernel& kernel, const Call& call) {
            const BackwardProblem& problem = call.backward();
            BackwardArguments arguments{};
            const TensorMaps maps{call, config.d_head, is_ragged};
            maps.like_q(arguments.q, problem.q, problem.dim, config.B_r);
            maps.like_k(arguments.k, problem.k, problem.dim, config.B_c);
            maps.like_k(arguments.v, problem.v, problem.dim_v, config.B_c);
            maps.like_q(arguments.d_out, problem.d_out, problem.dim_v, config.B_r);
            arguments.problem = workspace.arguments(call);
            arguments.order = order;
            arguments.tiles = tiles;
            arguments.early_tiles = early_tiles;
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
  const int heads = shape.wants_lists()
                        ? listed_heads_side_by_side(shape, grid, gpu)
                        : heads_side_by_side(shape, workspace.splits.count, grid, gpu.sm_count);
  const device::Variant variant = variant_for(shape);
  const KernelSpec spec =
      backward_kernel(kFused, config, variant,
                      (config.B_c / hopper::kWarpgroupRows + 1) * hopper::kWarpgroupThreads,
                      hopper::fused_shared_bytes(config, hopper::fused_kv_stages(config)));
  const Overlap overlap = choose_overlap(shape, grid, heads, gpu);
  plan.launches = {persistent_launch(spec, config, workspace, grid.tiles(),
                                     grid.order(heads, heads), 0, overlap.early_tiles)};
  workspace.complete(plan, overlap.early_heads, overlap.side_sms);
  if (!variant.listed) return;
  ListedTiles tiles = listed_tiles(config, variant, /*keeps_keys=*/true);
  tiles.counts_visits = true;
  add_block_lists(plan, tiles);
}

void add_unfused_launches(Plan& plan, const runtime::Gpu& gpu) {
  const ProblemShape& shape = plan.shape;
  const BackwardWorkspace workspace(shape, gpu, shape.packed());
  device::Variant variant = variant_for(shape);
  // Each later kernel needs nothing of the one before, and so fills the SMs as that one ends.
  const auto add = [&](const KernelTemplate& kind, const BackwardConfig& config, int shared_bytes,
                       int tiles, device::TileOrder order, int early_tiles) {
    const auto counter = static_cast<int>(plan.launches.size());
    plan.launches.push_back(persistent_launch(
        backward_kernel(kind, config, variant, 3 * hopper::kWarpgroupThreads,
                        shape.is_wide() ? hopper::kSharedLimit : shared_bytes),
        config, workspace, tiles, order, counter, counter == 0 ? early_tiles : tiles));
  };

  BackwardConfig config = keys_config(shape);
  TileGrid grid = key_grid(shape, config.B_c, workspace.splits.count);
  const int heads = heads_in_a_round(shape, grid, gpu.sm_count);
  const Overlap overlap = choose_overlap(shape, grid, heads, gpu);
  add(shape.is_wide() ? kWideKeys : kKeys, config, hopper::keys_shared_bytes(config, variant),
      grid.tiles(), grid.order(heads, heads), overlap.early_tiles);
  if (shape.is_wide()) add(kWideValues, config, 0, grid.tiles(), grid.order(heads, heads), 0);

  // It walks the keys as the forward does.
  variant.windowed |= variant.batching != device::Batching::dense;
  variant.long_rows = shape.has_long_rows();
  config = queries_config(shape);
  grid = query_grid(shape, config.B_r);
  add(shape.is_wide() ? kWideQueries : kQueries, config,
      hopper::queries_shared_bytes(config, variant), grid.tiles(), query_order(shape, grid, gpu),
      0);
  workspace.complete(plan, overlap.early_heads, overlap.side_sms);
  if (!variant.listed) return;
  add_block_lists(plan, listed_tiles(config, variant, /*keeps_keys=*/false));
  add_block_lists(plan, listed_tiles(keys_config(shape), variant, /*keeps_keys=*/true));
}

}  // namespace

void add_backward_launches(Plan& plan, const runtime::Gpu& gpu) {
  (plan.shape.d_head() <= hopper::kWidestFusedHead ? add_fused_launch : add_unfused_launches)(plan,
                                                                                              gpu);
}

}  // namespace tileattn::cuda::sm90
