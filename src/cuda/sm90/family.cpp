// What the Hopper family takes, and its forward pass.
#include "cuda/sm90/family.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/common/arguments.hpp"
#include "device/shared/hopper_rules.hpp"

namespace tileattn::cuda::sm90 {
namespace {

namespace hopper = device::hopper;
using device::Multicast;
using device::Pairing;
using ForwardArguments = device::HopperForwardArguments;

constexpr KernelTemplate kForward{"hopper_forward", "sm90/forward.cuh",
                                  "HopperForward<$config, $variant>"};

constexpr KernelTemplate kCombine{"hopper_combine", "sm90/combine.cuh", "CombineTiles<$config>"};

ForwardArguments forward_arguments(const Call& call, const HopperConfig& config,
                                   bool is_folded = false) {
  const Problem& problem = call.problem;
  ForwardArguments arguments{};
  arguments.problem = call.arguments;
  const TensorMaps maps{call, config.d_head, problem.ragged() || is_folded};
  maps.like_q(arguments.q, problem.q, problem.dim, is_folded ? 16 : hopper::kWarpgroupRows);
  maps.like_k(arguments.k, problem.k, problem.dim, config.B_c);
  maps.like_k(arguments.v, problem.v, problem.dim_v, config.B_c);
  return arguments;
}

/// A cluster of two heads costs nothing. One of two blocks wastes a tile if their number is odd,
/// and both visit the keys of either. The batch plays no part, so a sequence's bits do not depend
/// on it. Under a mask or a bias, each block retries tiles by itself.
Multicast choose_multicast(const ProblemShape& shape, const HopperConfig& config, int blocks) {
  if (config.cluster == 1 || shape.features.hides_keys()) return Multicast::none;
  if (shape.group() % 2 == 0) return Multicast::heads;
  const bool wastes_little = blocks >= 64 || (blocks % 2 == 0 && !shape.features.causal);
  return wastes_little ? Multicast::blocks : Multicast::none;
}

Pairing choose_pairing(const ProblemShape& shape) {
  if (!shape.is_triangular()) return Pairing::singly;
  // A ramp fetches its keys twice, which costs more than it saves where memory sets the pace.
  const bool is_memory_bound = shape.seq_q < 768 && shape.dim > 64;
  return is_memory_bound ? Pairing::pairs : Pairing::pairs_then_ramp;
}

/// A dense batch has a static tile scheduler.
Launch dense_launch(const KernelSpec& spec, const ProblemShape& shape, const HopperConfig& config) {
  const TileGrid tiles = query_grid(shape, config.B_r);
  const Multicast wanted = choose_multicast(shape, config, tiles.blocks);
  const Pairing pairing = choose_pairing(shape);
  return {
      spec, [=](const runtime::Kernel& kernel, const Call& call) {
        // Only the driver knows how many clusters fit, and only once the kernel is loaded.
        const int clusters = wanted == Multicast::none ? 0 : kernel.resident_pairs(call.stream);
        ForwardArguments arguments = forward_arguments(call, config);
        arguments.multicast = clusters > 0 ? wanted : Multicast::none;
        const int heads = tiles.heads / (arguments.multicast == Multicast::heads ? 2 : 1);
        const int blocks_per_tile = arguments.multicast == Multicast::blocks ? 2 : 1;
        const int blocks = device::ceil_div(tiles.blocks, blocks_per_tile);
        if (pairing != Pairing::singly) {  // the tile that is not full had better be the shortest
          const int spare =
              blocks * blocks_per_tile * config.B_r - static_cast<int>(call.problem.seq_q);
          const int step = config.B_r % config.B_c == 0 ? config.B_r : hopper::kWarpgroupRows;
          arguments.spare_rows = spare / step * step;
        }
        arguments.schedule = {tiles.batch, heads, blocks, pairing,
                              clusters > 0 ? clusters : call.stream.gpu().sm_count};
        if (!config.persistent) arguments.schedule.launch_a_block_for_each_work_tile();
        const int cluster = clusters > 0 ? 2 : 1;
        kernel.launch(arguments.schedule.workers() * cluster, &arguments, call.stream,
                      {.cluster = cluster, .is_dependent = true});
      }};
}

device::PartialResults partials_of(const Call& call) {
  const Problem& problem = call.problem;
  const std::int64_t row = device::PartialResults::row_bytes(problem.dim_v);
  const std::int64_t head = problem.seq_q * row;
  return {{call.workspace() + kWorkspaceHeaderBytes, problem.heads * head, head, row},
          (problem.packed() ? 1 : problem.batch) * problem.heads * head};
}

/// Other batches, and folded tiles, have a dynamic one, where there is a counter for it.
Launch ragged_launch(const KernelSpec& spec, const ProblemShape& shape, const FoldedTiles& folded,
                     const runtime::Gpu& gpu) {
  const HopperConfig& config = *folded.config.get_if<HopperConfig>();
  const TileGrid grid = query_grid(shape, config.B_r / folded.heads, folded.heads);
  const device::TileOrder order = query_order(shape, grid, gpu);
  const int tiles = grid.tiles() * folded.splits;
  const int blocks = config.persistent ? std::min(tiles, gpu.sm_count) : tiles;
  const device::Folding folding{
      .head_warps_log2 = std::countr_zero(static_cast<unsigned>(config.B_r / 16 / folded.heads)),
      .group_tiles = device::Divisor(static_cast<int>(grid.heads / shape.kv_heads)),
      .most_splits = device::Divisor(folded.splits),
      .split_blocks = device::Divisor(folded.split_blocks),
      .partials = {}};
  const bool is_folded = spec.variant.folded;
  const bool follows_decode = shape.features.paged && shape.packed();  // which clears the counter
  const auto enqueue = [=](const runtime::Kernel& kernel, const Call& call) {
    ForwardArguments arguments = forward_arguments(call, config, is_folded);
    arguments.order = order;
    arguments.tiles = tiles;
    arguments.workers = blocks;
    arguments.folding = folding;
    if (folding.most_splits.value() > 1) arguments.folding.partials = partials_of(call);
    auto* const in_workspace = reinterpret_cast<std::uint32_t*>(call.workspace());
    bool follows_memset = false;
    if (follows_decode) {
      arguments.tiles_taken = in_workspace;
    } else if (tiles > blocks) {
      arguments.tiles_taken = call.stream.counter();
      follows_memset = arguments.tiles_taken == nullptr && in_workspace != nullptr;
    }
    if (follows_memset) call.stream.clear(arguments.tiles_taken = in_workspace);
    kernel.launch(blocks, &arguments, call.stream, {.is_dependent = !follows_memset});
  };
  return {spec, enqueue, follows_decode};
}

void add_combine(Plan& plan, int splits) {
  using Arguments = device::CombineTilesArguments;
  const ProblemShape& shape = plan.shape;
  // A caller may ask for the workspace first, and then pad the heads.
  const auto dim_v = device::round_up<std::int64_t>(shape.dim_v, device::kHeadDimStep);
  const std::int64_t rows = shape.batch_axis() * shape.heads * shape.seq_q;
  plan.workspace_bytes =
      kWorkspaceHeaderBytes + splits * rows * device::PartialResults::row_bytes(dim_v);
  Arguments sizes{};
  sizes.threads = static_cast<int>(rows * dim_v / 4);
  sizes.threads_per_row = device::Divisor(static_cast<int>(dim_v / 4));
  sizes.queries = device::Divisor(static_cast<int>(shape.seq_q));
  sizes.heads = device::Divisor(static_cast<int>(shape.heads));
  plan.launches.push_back(
      {{.kind = &kCombine, .dtype = shape.dtype, .threads = Arguments::kThreads},
       [=](const runtime::Kernel& kernel, const Call& call) {
         Arguments arguments = sizes;
         arguments.problem = call.arguments;
         arguments.partials = partials_of(call);
         kernel.launch(device::ceil_div(sizes.threads, Arguments::kThreads), &arguments,
                       call.stream, {.is_dependent = true});
       }});
}

}  // namespace

const char* HopperFamily::obstacle(const ProblemShape& shape, const runtime::Gpu& gpu) const {
  static_assert(hopper::kLargestHeadDim == 256);
  if (gpu.capability != 90) return "needs compute capability 9.0";
  if (shape.d_head() > hopper::kLargestHeadDim) return "takes head dims up to 256";
  if (shape.has_tma_strides || shape.features.paged) return nullptr;
  return shape.is_backward ? "needs strides of q, k, v and d_out from 0 to 2^39"
                           : "needs strides of q, k and v from 0 to 2^39";
}

bool HopperFamily::reads_cache(const ProblemShape& shape) const {
  // Its consumers clear the ends of V in a tile's first and last block, which must be the keys'
  // own.
  const bool starts_at_end = shape.features.causal || !shape.features.alibi;
  return shape.has_aligned_pages && shape.has_tma_strides && starts_at_end && shape.batch > 0;
}

void HopperFamily::add_launches(Plan& plan, const runtime::Gpu& gpu) const {
  if (!plan.config) return add_backward_launches(plan, gpu);
  const ProblemShape& shape = plan.shape;
  const auto folded = plan.is_config_forced ? std::nullopt : choose_folding(*this, shape, gpu);
  device::Variant variant = shape.variant();
  if (folded) {
    plan.config = folded->config;
    plan.origin = "the cost of its tiles";
    variant.folded = true;
    if (!shape.ragged()) variant.batching = device::Batching::ranged;
  }
  const bool is_dense = variant.batching == device::Batching::dense;
  variant.windowed |= !is_dense;  // a sequence's first block may begin before it
  const KernelSpec spec = forward_kernel(kForward, *plan.config, variant);
  plan.launches = {
      is_dense
          ? dense_launch(spec, shape, *plan.config->get_if<HopperConfig>())
          : ragged_launch(spec, shape, folded.value_or(FoldedTiles{*plan.config, 1, 1, 1}), gpu)};
  if (folded && folded->splits > 1) add_combine(plan, folded->splits);
}

std::string HopperFamily::broken_rule(const Config& /*config*/, const runtime::Gpu& gpu) const {
  return gpu.capability == 90 ? "" : "the hopper family needs compute capability 9.0";
}

Footprint HopperFamily::footprint(const Config& config) const {
  const HopperConfig& fields = *config.get_if<HopperConfig>();
  return {fields.B_r, fields.B_c,       hopper::threads(fields), hopper::shared_bytes(fields),
          1,          fields.persistent};
}

}  // namespace tileattn::cuda::sm90
