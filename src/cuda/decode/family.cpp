// What the decode family takes, and its launches.
#include "cuda/decode/family.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "cuda/common/arguments.hpp"
#include "device/shared/decode_arguments.hpp"
#include "device/shared/variant.hpp"
#include "util/text.hpp"

namespace tileattn::cuda::decode {
namespace {

using device::ceil_div;
using device::DecodeArguments;
using std::int64_t;

constexpr KernelTemplate kSplitKv{"decode", "decode/split_kv.cuh",
                                  "Decode<DecodeConfig{$config}, $variant>"};
constexpr KernelTemplate kCombine{"combine", "decode/combine.cuh", "Combine<$config, $variant>"};

device::Variant variant_for(const ProblemShape& shape) {
  device::Variant variant = shape.checked_variant();
  if (variant.mask != device::Mask::none) variant.mask = device::Mask::per_score;
  if (!variant.paged) {  // these cost next to nothing here, so fewer kernels serve all calls
    variant.causal = true;
    variant.batching = device::Batching::ranged;
  }
  return variant;
}

/// In a packed batch that no tiled kernel shares, a request may be longer than expected.
bool takes_any_length(const ProblemShape& shape) { return shape.packed() && !shape.mixed(); }

/// How much work there can be. The lengths are known only on the GPU.
struct WorkBounds {
  WorkBounds(const ProblemShape& shape, const DecodeConfig& config)
      : tokens(takes_any_length(shape) ? config.tokens() : most_tokens(shape)),
        units_per_request(token_tiles(shape, config)),
        units(takes_any_length(shape) ? shape.batch + shape.seq_q / config.tokens()
                                      : shape.batch * units_per_request),
        unit_steps(device::kStartingSteps +
                   std::max<int64_t>(ceil_div<int64_t>(shape.seq_k, config.keys()), 1)) {
    const int64_t per_unit = std::max(unit_steps, shape.heads * tokens);
    fits_32_bits = static_cast<double>(units) * static_cast<double>(per_unit) < 0x1p30;
  }

  int64_t tokens;  ///< of a request, or of a unit
  int64_t units_per_request;
  int64_t units;
  int64_t unit_steps;
  bool fits_32_bits;  ///< in which the kernels count steps, rows and slots
};

/// Narrow enough to load a unit's splits at once, if all units are alike.
/// Segments are merged in order, by one lane for each column.
int slice_lanes_log2(const DecodeConfig& config, int64_t partitions, int64_t units) {
  if (config.is_invariant()) return 5;
  const auto rounds =
      ceil_div<std::uint64_t>(partitions / units + 1, DecodeArguments::kSplitsAtOnce);
  return std::max(5 - std::countr_zero(std::bit_ceil(rounds)), 0);
}

/// If each thread block has so many ranks, and 1 / `share` of the GPU is to be used.
int64_t partitions_for(const ProblemShape& shape, const DecodeConfig& config,
                       const runtime::Gpu& gpu, int64_t block_ranks, int share = 1) {
  const WorkBounds work(shape, config);
  const int64_t ranks = int64_t{gpu.sm_count} * blocks_per_sm(shape, config, gpu) * block_ranks;
  return std::clamp<int64_t>(ranks / (head_tiles(shape, config) * config.tile_warps()) / share, 1,
                             ceil_div<int64_t>(work.units * work.unit_steps, device::kFewestSteps));
}

/// From `splits_at` on: the KvSplits of each unit, and then enough slots for any schedule.
struct SplitsWorkspace {
  SplitsWorkspace(std::size_t splits_at, const ProblemShape& shape, const DecodeConfig& config,
                  const runtime::Gpu& gpu) {
    const WorkBounds work(shape, config);
    const int64_t most = partitions_for(shape, config, gpu, config.warps());
    const int64_t split_units = std::min(work.units, most);
    const int64_t band =
        shape.features.causal && shape.lookback
            ? *shape.lookback + shape.lookahead + shape.seq_q + device::kSegmentKeys
            : shape.seq_k;
    unit_slots =
        static_cast<int>(ceil_div<int64_t>(std::min(band, shape.seq_k), device::kSegmentKeys));
    const int64_t slots = config.is_invariant() ? split_units * unit_slots : split_units + most;
    slot_bytes = std::min<int64_t>(work.tokens, config.tokens()) * shape.heads *
                 device::split_row_bytes(static_cast<int>(shape.dim_v));
    slots_at = device::round_up<std::size_t>(splits_at + work.units * sizeof(device::KvSplits),
                                             kLineBytes);
    end = slots_at + slots * slot_bytes;
  }

  int unit_slots;
  int64_t slot_bytes;
  std::size_t slots_at;
  std::size_t end;
};

device::Divisor divisor(int64_t value) { return device::Divisor(static_cast<int>(value)); }

}  // namespace

const char* DecodeFamily::obstacle(const ProblemShape& shape, const runtime::Gpu& /*gpu*/) const {
  const device::Variant& features = shape.features;
  if (shape.is_backward || features.saves || features.dropout) return "is for inference";
  if (features.sparse) return "takes no key_indices";
  if (features.invariant && features.hides_keys())
    return "has other blocks than a mask or a bias leaves room for";
  if (!shape.has_workspace) return "needs a workspace";
  // A warp's registers hold no wider output.
  if (shape.batch == 0 || shape.d_head() > 256) return "takes head dims up to 256";
  const int most_passes = shape.seq_k >= 16 * shape.seq_q ? 2 : 1;
  if (!shape.packed() && shape.seq_q > kMostQueries &&
      token_tiles(shape, config_for(shape)) > most_passes) {
    return "takes requests of up to 8 queries, or of as many as fit one tile, or two on a context";
  }
  if (overrides_choice(shape)) return nullptr;
  if (!features.paged && (shape.packed() || features.scales_first))
    return "takes this only on a KV cache";
  return WorkBounds(shape, config_for(shape)).fits_32_bits ? nullptr : "counts in 32 bits";
}

bool DecodeFamily::overrides_choice(const ProblemShape& shape) const {
  return shape.features.paged && (shape.packed() || shape.seq_q <= kMostQueries);
}

// Only the GPU knows which requests of a packed batch are short. The batch's size must not take
// a batch-invariant request from a named config, which may have other bits.
int DecodeFamily::takes_only_up_to(const ProblemShape& shape) const {
  const bool takes_all = !shape.packed() || (shape.max_seqlen_q == 1 && !shape.features.invariant &&
                                             WorkBounds(shape, config_for(shape)).fits_32_bits);
  return takes_all ? 0 : kMostQueries;
}

void DecodeFamily::add_launches(Plan& plan, const runtime::Gpu& gpu) const {
  const ProblemShape& shape = plan.shape;
  const TimedSchedule fastest = fastest_schedule(shape, gpu);
  const DecodeConfig& config = fastest.config;
  const WorkBounds work(shape, config);
  if (!work.fits_32_bits) {
    refuse("q has ", shape.batch, " requests of ", shape.heads, " heads and up to ", shape.seq_k,
           " keys, which is too much for one GPU call; split the batch");
  }

  const DecodeSchedule schedule = fastest.schedule;
  const bool is_unsplit = schedule.is_unsplit;
  const int blocks = blocks_per_sm(shape, config, gpu);
  const int block_ranks = schedule.divides_keys ? 1 : config.warps();
  const int64_t partition_ranks = head_tiles(shape, config) * config.tile_warps();
  const int64_t steps = work.units * work.unit_steps;
  const int64_t ample = is_unsplit ? shape.batch : partitions_for(shape, config, gpu, block_ranks);
  // Where the steps are few, the splits of many rows take longer than half the warps would.
  const bool has_large_splits = !schedule.divides_keys && !is_unsplit && config.tile_warps() == 1 &&
                                rows_in_use(shape, config) >= 8;
  const int64_t of_few_steps =
      has_large_splits ? partitions_for(shape, config, gpu, block_ranks, 2) : ample;
  const int64_t partitions = steps < DecodeArguments::kAmpleSteps * ample ? of_few_steps : ample;
  const int lanes_log2 = slice_lanes_log2(config, partitions, shape.batch * work.units_per_request);
  const int64_t slices = ceil_div(shape.dim_v, int64_t{4} << lanes_log2);
  const int64_t combined_tokens = shape.packed() ? 1 : work.tokens;

  DecodeArguments sizes{};
  sizes.schedule = schedule;
  sizes.heads = divisor(shape.heads);
  sizes.unit_tokens = divisor(config.tokens());
  sizes.units_per_request = static_cast<int>(work.units_per_request);
  sizes.partition_ranks = divisor(partition_ranks);
  sizes.group_tiles = divisor(ceil_div<int64_t>(shape.group(), config.heads));
  sizes.resident_blocks = gpu.sm_count * (is_unsplit ? blocks_that_fit(config, gpu) : blocks);
  sizes.partitions = static_cast<int>(partitions);
  sizes.partitions_of_few_steps = static_cast<int>(of_few_steps);
  const auto beside = std::ranges::find_if(plan.launches, &Launch::overlaps_previous);
  sizes.shares_gpu = beside != plan.launches.end();
  sizes.slice_lanes_log2 = lanes_log2;
  sizes.takes_any_length = takes_any_length(shape);
  sizes.slices = divisor(slices);
  sizes.combined_tokens = divisor(combined_tokens);

  const std::size_t splits_at = std::max(plan.workspace_bytes, kWorkspaceHeaderBytes);
  const SplitsWorkspace workspace(splits_at, shape, config, gpu);
  sizes.slot_bytes = workspace.slot_bytes;
  sizes.unit_slots = workspace.unit_slots;
  // A part of the GPU may choose other tiles, so the workspace suits them all.
  for (const DecodeConfig& any : configs_for(shape)) {
    plan.workspace_bytes =
        std::max(plan.workspace_bytes, SplitsWorkspace(splits_at, shape, any, gpu).end);
  }

  const auto on_blocks = [&](int64_t count, bool checks_pages = false) {
    return [=, takes_all = !shape.mixed()](const runtime::Kernel& kernel, const Call& call) {
      const Problem& problem = call.problem;
      DecodeArguments arguments = sizes;
      arguments.q = in_bytes(problem.q, problem.q_dtype());
      arguments.k = in_bytes(problem.k, problem.kv_dtype());
      arguments.v = in_bytes(problem.v, problem.kv_dtype());
      arguments.problem = call.arguments;
      if (takes_all) arguments.problem.pages.most_decoded = std::numeric_limits<int>::max();
      arguments.splits = call.workspace() + splits_at;
      arguments.slots = call.workspace() + workspace.slots_at;
      if (checks_pages) arguments.check = page_check(problem, call.arguments.pages);
      kernel.launch(count + arguments.check.blocks, &arguments, call.stream,
                    {.is_dependent = true});
    };
  };
  const int64_t grid = ceil_div<int64_t>(partitions * partition_ranks, block_ranks);
  const bool shares_sms = is_unsplit && grid > gpu.sm_count;
  const int warps = config.warps() - (schedule.is_thin ? 1 : 0);
  const device::Variant variant = variant_for(shape);
  const KernelSpec split_kv{
      .kind = &kSplitKv,
      .dtype = shape.dtype,
      .tiles = {config.d_head, config.rows, config.heads, config.ring, config.loaders,
                config.keeps_fp8},
      .variant = variant,
      .threads = 32 * (warps + config.loaders),
      // With room for one block more, some SMs would get it while others are still busy.
      .shared_bytes = std::max(config.shared_bytes() / config.warps() * warps,
                               shares_sms ? 0 : gpu.shared_bytes_per_sm / (blocks + 1))};
  // Splits look alike, whatever the tiles and the masks that made them.
  const KernelSpec combine{.kind = &kCombine,
                           .dtype = shape.dtype,
                           .variant = {.batching = variant.batching,
                                       .paged = shape.packed(),
                                       .left_padded = shape.packed() && variant.left_padded,
                                       .max_scores = variant.max_scores,
                                       .invariant = variant.invariant,
                                       .scaled = variant.has_scales()},
                           .threads = DecodeArguments::kCombiningThreads};
  plan.launches.insert(sizes.shares_gpu ? beside : plan.launches.begin(),
                       {split_kv, on_blocks(grid)});
  if (is_unsplit) return;
  plan.launches.push_back(
      {combine, on_blocks(ceil_div<int64_t>(shape.batch * combined_tokens * shape.heads * slices,
                                            combine.threads / 32),
                          shape.mixed())});
}

}  // namespace tileattn::cuda::decode
