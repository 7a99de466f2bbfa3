// What the Hopper family takes, and its forward pass.
#include "cuda/sm90/family.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>

#include "cuda/common/arguments.hpp"
#include "cuda/common/block_lists.hpp"
#include "device/shared/decode_arguments.hpp"
#include "device/shared/hopper_rules.hpp"

namespace tileattn::cuda::sm90 {
namespace {

namespace hopper = device::hopper;
using device::Multicast;
using device::Pairing;
using ForwardArguments = device::HopperForwardArguments;

constexpr KernelTemplate kForward{"hopper_forward", "sm90/forward.cuh",
                                  "HopperForward<$config, $variant>"};

constexpr KernelTemplate kWideForward{"hopper_wide_forward", "sm90/wide/forward.cuh",
                                      "HopperWideForward<$config, $variant>"};

constexpr KernelTemplate kCombine{"hopper_combine", "sm90/combine.cuh",
                                  "CombineTiles<$config, $variant>"};

device::Folding in_workspace(device::Folding folding, const Call& call) {
  if (folding.slots.capacity > 0) folding.slots.data = call.workspace() + kLineBytes;
  return folding;
}

/// Only the kernel for wide heads takes longer runs, where the pages allow them.
int page_run(const Cache& cache, const HopperConfig& config) {
  if (!hopper::is_wide(config.d_head)) return device::kPageRun;
  return cache.table ? static_cast<int>(std::gcd(cache.page_size, config.B_c)) : config.B_c;
}

ForwardArguments forward_arguments(const Call& call, const HopperConfig& config,
                                   device::Variant variant, const device::Folding& folding = {},
                                   const WidePool& pool = {}) {
  const Problem& problem = call.problem;
  ForwardArguments arguments{};
  arguments.problem = call.arguments;
  const TensorMaps maps{call, config.d_head, variant.batching != device::Batching::dense};
  if (variant.folded) {
    arguments.folding = in_workspace(folding, call);
    maps.like_q(arguments.q, problem.q, problem.dim, folding.queries.value(), folding.heads);
  } else {
    maps.like_q(arguments.q, problem.q, problem.dim, hopper::kWarpgroupRows);
  }
  const Rows<const void> out{problem.out.data, problem.out.batch_stride, problem.out.row_stride,
                             problem.out.head_stride};
  arguments.has_out_map = hopper::stores_by_tma(config, variant) && suits_tma(out);
  if (arguments.has_out_map) maps.like_out(arguments.out, out, 16);
  const TensorMaps of_values{call, device::value_width(config.d_head, variant), maps.is_ragged};
  if (pool.rows > 0) {
    arguments.wide_ranges = call.workspace() + pool.ranges_at;
    maps.of_pool(arguments.k, pool, 0, problem.dim, config.B_c);
    of_values.of_pool(arguments.v, pool, problem.dim, problem.dim_v, config.B_c);
  }
  if (variant.scattered) {
    arguments.scattered = scattered_cache(problem).value();
  } else {
    arguments.page_run = page_run(problem.cache, config);
    const int rows = problem.paged() ? arguments.page_run : config.B_c;
    maps.like_k(arguments.k, problem.k, problem.dim, rows);
    if (!variant.latent) of_values.like_k(arguments.v, problem.v, problem.dim_v, rows);
  }
  return arguments;
}

/// A cluster of two heads costs nothing. One of two blocks wastes a tile if their number is odd,
/// and both visit the keys of either. The batch plays no part, so a sequence's bits do not depend
/// on it. Under a mask or a bias, each block retries tiles by itself.
Multicast choose_multicast(const ProblemShape& shape, const HopperConfig& config, int blocks) {
  if (config.cluster == 1 || shape.features.hides_keys()) return Multicast::none;
  if (shape.group() % 2 == 0) return Multicast::heads;
  // Wide heads are bound by their loads, and so gain more.
  const bool wastes_little =
      blocks >= (shape.is_wide() ? 4 : 64) || (blocks % 2 == 0 && !shape.features.causal);
  return wastes_little ? Multicast::blocks : Multicast::none;
}

/// A dense batch has a static tile scheduler.
Launch dense_launch(const KernelSpec& spec, const ProblemShape& shape, const HopperConfig& config,
                    const runtime::Gpu& gpu) {
  const TileGrid tiles = query_grid(shape, config.B_r);
  const Multicast wanted = choose_multicast(shape, config, tiles.blocks);
  const device::Variant variant = spec.variant;
  const Pairing pairing = choose_pairing(shape, tiles.tiles(), gpu);
  return {
      spec, [=](const runtime::Kernel& kernel, const Call& call) {
        // Only the driver knows how many clusters fit, and only once the kernel is loaded.
        const int clusters = wanted == Multicast::none ? 0 : kernel.resident_pairs(call.stream);
        ForwardArguments arguments = forward_arguments(call, config, variant);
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

device::Folding folding_of(const ProblemShape& shape, const FoldedTiles& folded) {
  const auto group_tiles = device::ceil_div(static_cast<int>(shape.group()), folded.heads);
  return {.heads = folded.heads,
          .queries = device::Divisor(folded.queries),
          .group_tiles = device::Divisor(group_tiles),
          .head_tiles = device::Divisor(group_tiles * static_cast<int>(shape.kv_heads)),
          .key_memory = folded.key_memory,
          .split_size = folded.split_size,
          .split_blocks = folded.split_blocks,
          .slots = {nullptr, folded.slots,
                    device::Divisor(device::round_up(folded.heads * folded.queries, 16))}};
}

/// Other batches, and folded or listed tiles, have a dynamic one.
Launch ragged_launch(const KernelSpec& spec, const ProblemShape& shape, const HopperConfig& config,
                     const std::optional<FoldedTiles>& folded, const WidePool& pool,
                     const runtime::Gpu& gpu) {
  const TileGrid grid =
      folded ? query_grid(shape, folded->queries, folded->heads) : query_grid(shape, config.B_r);
  const device::TileOrder order = query_order(shape, grid, gpu);
  const device::Folding folding = folded ? folding_of(shape, *folded) : device::Folding{};
  const int tiles = grid.tiles() + folding.slots.capacity;  // at most
  const int blocks = config.persistent ? std::min(tiles, gpu.sm_count) : tiles;
  const device::Variant variant = spec.variant;
  const bool may_prefetch = variant.latent && variant.paged && shape.kv_heads == 1;
  const bool reads_keys_once = shape.longest_q() * shape.group() <= config.B_r;
  const auto enqueue = [=](const runtime::Kernel& kernel, const Call& call) {
    ForwardArguments arguments = forward_arguments(call, config, variant, folding, pool);
    if (may_prefetch) {
      if (const auto cache = scattered_cache(call.problem)) {
        arguments.scattered = *cache;
        arguments.prefetched_parts = std::max(blocks / static_cast<int>(call.problem.batch), 1);
      }
    }
    arguments.reads_keys_once = reads_keys_once;
    arguments.order = order;
    arguments.tiles = tiles;
    arguments.workers = blocks;
    arguments.tiles_taken = call.counter;
    kernel.launch(blocks, &arguments, call.stream, {.is_dependent = true});
  };
  return {spec, enqueue, shape.mixed()};
}

void add_combine(Plan& plan, const FoldedTiles& folded, const runtime::Gpu& gpu) {
  using Arguments = device::CombineTilesArguments;
  constexpr int kBlocksPerSlot = 32 * Arguments::kSlotWarps / Arguments::kThreads;
  const ProblemShape& shape = plan.shape;
  const device::Folding folding = folding_of(shape, folded);
  // Each thread block of the forward kernel makes sure that one of these has a record.
  static_assert(kBlocksPerSlot == Arguments::kBlocksPerSm);
  const int slots_at_once = std::min(gpu.sm_count, folded.slots);
  plan.launches.push_back({{.kind = &kCombine,
                            .dtype = shape.dtype,
                            .variant = {.saves = shape.features.saves,
                                        .max_scores = shape.features.max_scores,
                                        .invariant = shape.features.invariant,
                                        .fp8 = shape.features.fp8},
                            .threads = Arguments::kThreads},
                           [=](const runtime::Kernel& kernel, const Call& call) {
                             const Arguments arguments{call.arguments, in_workspace(folding, call),
                                                       slots_at_once};
                             kernel.launch(slots_at_once * kBlocksPerSlot, &arguments, call.stream,
                                           {.is_dependent = true});
                           }});
}

}  // namespace

const char* HopperFamily::obstacle(const ProblemShape& shape, const runtime::Gpu& gpu) const {
  if (gpu.capability != 90) return "needs compute capability 9.0";
  if (shape.has_tma_strides || shape.features.paged) return nullptr;
  return shape.is_backward ? "needs strides of q, k, v and d_out from 0 to 2^39"
                           : "needs strides of q, k and v from 0 to 2^39";
}

bool HopperFamily::reads_inputs(const ProblemShape& shape) const {
  if (!shape.features.paged && !shape.has_fp8_keys() && !shape.features.sparse) return true;
  if (shape.features.sparse && (!shape.is_wide() || shape.features.alibi)) return false;
  // On a cache, only the usual listed kernel has both loader warps and retries.
  const bool may_hide_keys = shape.wants_lists() && !shape.has_fp8_keys() && !shape.is_wide();
  if (shape.features.hides_keys() && !may_hide_keys) return false;
  // The decode kernel would not round P as the FP8 GEMMs do.
  if (shape.q_dtype() == DType::e4m3 &&
      (shape.d_head() % 64 != 0 || shape.is_wide() || shape.features.invariant))
    return false;
  return shape.has_tma_strides && shape.batch > 0 && (shape.features.paged || shape.seq_k > 0) &&
         (shape.has_numbered_rows || !shape.needs_row_copies());
}

void HopperFamily::add_launches(Plan& plan, const runtime::Gpu& gpu) const {
  if (!plan.config) return add_backward_launches(plan, gpu);
  ProblemShape& shape = plan.shape;
  // The decode kernel reads the keys again for every 16 rows, and a folded tile for 128 or more.
  ProblemShape with_folding = shape;
  const auto one_pass =
      device::DecodeConfig::kWarpRows / std::bit_ceil<std::uint64_t>(shape.group());
  with_folding.max_decode_queries =
      std::min(shape.max_decode_queries, std::max(static_cast<int>(one_pass), 1));
  const auto folded = plan.is_config_forced && !shape.features.sparse
                          ? std::nullopt
                          : choose_tiles(*this, with_folding, gpu).folded;
  device::Variant variant = shape.needs_row_copies() ? shape.checked_variant() : shape.variant();
  variant.scattered = shape.needs_row_copies();
  variant.latent = shape.is_latent;
  variant.causal |= variant.sparse;  // only the loaders look at positions
  if (folded) {
    shape = with_folding;
    plan.config = folded->config;
    plan.origin = "the cost of its tiles";
    variant.folded = true;
  }
  if (!shape.ragged() && (variant.folded || variant.scattered))
    variant.batching = device::Batching::ranged;
  variant.writes_fp16 = shape.q_dtype() == DType::e4m3 && shape.dtype == DType::fp16;
  const bool is_dense = variant.batching == device::Batching::dense;
  variant.listed = shape.wants_lists();
  if (variant.listed && !plan.is_config_forced)
    plan.config = for_lists(*plan.config->get_if<HopperConfig>(), shape);
  const bool is_static = is_dense && !variant.listed;
  variant.windowed |= !is_dense;  // a sequence's first block may begin before it
  const HopperConfig& config = *plan.config->get_if<HopperConfig>();
  const KernelSpec spec =
      forward_kernel(shape.is_wide() ? kWideForward : kForward, config, variant);
  const bool splits = folded && folded->slots > 0;
  if (splits) {
    plan.workspace_bytes =
        kLineBytes + folding_of(shape, *folded).slots.bytes(static_cast<int>(shape.dim_v));
  }
  const WidePool pool = add_widening(plan, gpu);
  plan.launches.push_back(is_static ? dense_launch(spec, shape, config, gpu)
                                    : ragged_launch(spec, shape, config, folded, pool, gpu));
  plan.needs_counter = !is_static;
  if (variant.listed) {
    add_block_lists(plan, {.B_r = config.B_r,
                           .B_c = config.B_c,
                           .alignment = device::Alignment::of_hopper_forward(variant)});
  }
  // Its loaders check the pages of a tile's queries, which may be all of a request's.
  plan.checks_pages =
      shape.features.sparse || (shape.is_wide() && folded && shape.longest_q() <= folded->queries);
  if (splits) add_combine(plan, *folded, gpu);
}

std::vector<KernelSpec> HopperFamily::alternatives(const Plan& plan,
                                                   const runtime::Gpu& gpu) const {
  std::vector<KernelSpec> kernels;
  const ProblemShape& shape = plan.shape;
  for (const Launch& launch : plan.launches) {
    const device::Variant variant = launch.kernel.variant;
    if (launch.kernel.kind != &kForward || plan.is_config_forced) continue;
    if (variant.folded) {
      for (const HopperConfig& config : folded_configs(*this, shape, gpu))
        kernels.push_back(forward_kernel(kForward, config, variant));
    } else if (shape.d_head() <= 128 && !shape.packed() && !shape.features.paged) {
      const Config tallest =
          adapted(tallest_config(shape.q_dtype(), shape.d_head()), shape.features);
      kernels.push_back(forward_kernel(kForward, tallest, variant));
    }
  }
  return kernels;
}

std::string HopperFamily::broken_rule(const Config& /*config*/, const runtime::Gpu& gpu) const {
  return gpu.capability == 90 ? "" : "the hopper family needs compute capability 9.0";
}

Footprint HopperFamily::footprint(const Config& config, device::Variant variant) const {
  const HopperConfig& fields = *config.get_if<HopperConfig>();
  return {fields.B_r,
          fields.B_c,
          hopper::threads(fields),
          hopper::is_wide(fields.d_head) ? hopper::kSharedLimit
                                         : hopper::shared_plan(fields, variant.invariant).bytes,
          1,
          fields.persistent};
}

}  // namespace tileattn::cuda::sm90
