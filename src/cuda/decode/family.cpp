#include "cuda/decode/family.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/common/arguments.hpp"
#include "device/shared/decode_arguments.hpp"
#include "device/shared/variant.hpp"
#include "util/text.hpp"

namespace tileattn::cuda::decode {
namespace {

using device::ceil_div;
using device::DecodeArguments;
using device::DecodeConfig;
using std::int64_t;

// A few queries leave a tile nearly empty, and perhaps most SMs without one. Measured on an H100.
constexpr double kCostPerKey = 0.25;
constexpr double kCostOfSecondLaunch = 192;
/// Of all requests and KV heads. Reading so many takes about as long as a tiled kernel's start.
constexpr double kKeysWorthTiles = 60000;

// The second of each has fixed splits.
constexpr std::array<KernelTemplate, 2> kSplitKv{
    {{"decode", "decode/split_kv.cuh", "Decode<DecodeConfig{$config, false}, $variant>"},
     {"decode", "decode/split_kv.cuh", "Decode<DecodeConfig{$config, true}, $variant>",
      "invariant_"}}};
constexpr std::array<KernelTemplate, 2> kCombine{
    {{"combine", "decode/combine.cuh", "Combine<$config, false, $variant>"},
     {"combine", "decode/combine.cuh", "Combine<$config, true, $variant>", "invariant_"}}};

device::Variant variant_for(const ProblemShape& shape) {
  device::Variant variant = shape.checked_variant();
  if (variant.mask != device::Mask::none) variant.mask = device::Mask::per_score;
  if (!variant.paged) {  // these cost next to nothing here, so fewer kernels serve all calls
    variant.causal = true;
    variant.batching = device::Batching::ranged;
  }
  return variant;
}

DecodeConfig config_for(const ProblemShape& shape) {
  const std::uint64_t most_heads = differs_by_head(shape.features) ? 8 : DecodeConfig::kMostRows;
  const auto heads =
      static_cast<int>(std::min(std::bit_ceil<std::uint64_t>(shape.group()), most_heads));
  // A warp's rows decide together when to rescale, so their number shows in the bits. A request on
  // a cache may also come in a packed batch.
  const bool is_like_packed = shape.packed() || (shape.features.paged && shape.batch_invariant);
  return {.element = shape.element(),
          .d_head = shape.d_head(),
          .rows = !is_like_packed && heads * shape.seq_q <= 8 ? 8 : DecodeConfig::kMostRows,
          .heads = heads,
          .has_fixed_splits = shape.batch_invariant};
}

/// How much work there can be. The lengths are known only on the GPU.
struct WorkBounds {
  WorkBounds(const ProblemShape& shape, const DecodeConfig& config)
      : tokens(std::min<int64_t>(shape.seq_q, shape.max_decode_queries())),
        units_per_request(ceil_div<int64_t>(tokens, config.tokens())),
        units(shape.batch * units_per_request),
        unit_steps(device::kStartingSteps +
                   std::max<int64_t>(ceil_div<int64_t>(shape.seq_k, config.keys()), 1)) {
    const int64_t per_unit =
        std::max({unit_steps, shape.heads * tokens, int64_t{device::kMostFixedSplits}});
    fits_32_bits = static_cast<double>(units) * static_cast<double>(per_unit) < 0x1p30;
  }

  int64_t tokens;  ///< of a request
  int64_t units_per_request;
  int64_t units;
  int64_t unit_steps;
  bool fits_32_bits;  ///< in which the kernels count steps, rows and slots
};

/// Narrow enough to load a unit's splits at once, if all units are alike. Of fixed splits a slice
/// has 32 columns.
int slice_lanes(const DecodeConfig& config, int64_t partitions, int64_t units) {
  if (config.has_fixed_splits) return 8;
  const auto rounds =
      ceil_div<std::uint64_t>(partitions / units + 1, DecodeArguments::kSplitsAtOnce);
  return std::max(32 / static_cast<int>(std::bit_ceil(rounds)), 2);
}

device::Divisor divisor(int64_t value) { return device::Divisor(static_cast<int>(value)); }

}  // namespace

const char* DecodeFamily::obstacle(const ProblemShape& shape, const runtime::Gpu& /*gpu*/) const {
  const device::Variant& features = shape.features;
  if (shape.is_backward || features.saves || features.dropout) return "is for inference";
  if (!shape.has_workspace) return "needs a workspace";
  if (shape.batch == 0 || (shape.packed() ? 1 : shape.seq_q) > shape.max_decode_queries()) {
    return "takes requests of up to 8 queries, and head dims up to 256";
  }
  if (features.paged) return nullptr;
  if (shape.packed() || features.scales_first) return "takes this only on a KV cache";
  return WorkBounds(shape, config_for(shape)).fits_32_bits ? nullptr : "counts in 32 bits";
}

double DecodeFamily::cost(const ProblemShape& shape, const runtime::Gpu& gpu) const {
  const auto keys = static_cast<double>(shape.seq_k);
  // Each unit of a request reads its keys again, where a folded Hopper tile reads them once.
  const std::int64_t passes = WorkBounds(shape, config_for(shape)).units_per_request;
  const bool has_rival = gpu.capability == 90 && !shape.batch_invariant &&
                         !shape.features.hides_keys() &&
                         (!shape.features.paged || shape.has_aligned_pages);
  const bool is_memory_bound =
      keys * static_cast<double>(shape.batch * shape.kv_heads) > kKeysWorthTiles;
  const double per_key =
      has_rival && is_memory_bound && passes > 1 ? static_cast<double>(passes) : kCostPerKey;
  // On a KV cache a tiled family has a second launch too.
  return per_key * keys + (shape.features.paged ? 0 : kCostOfSecondLaunch);
}

void DecodeFamily::add_launches(Plan& plan, const runtime::Gpu& gpu) const {
  const ProblemShape& shape = plan.shape;
  const DecodeConfig config = config_for(shape);
  const WorkBounds work(shape, config);
  if (!work.fits_32_bits) {
    refuse("q has ", shape.batch, " requests of ", shape.heads, " heads and up to ", shape.seq_k,
           " keys, which is too much for one GPU call; split the batch");
  }

  // Four warps keep an SM's share of the memory busy. More would only leave more splits.
  const int blocks_per_sm =
      std::clamp(gpu.shared_bytes_per_sm / (config.shared_bytes() + 1024), 1, 4 / config.warps());
  const int64_t group_tiles = ceil_div<int64_t>(shape.group(), config.heads);
  const int64_t partition_warps = shape.kv_heads * group_tiles;
  const int64_t partitions =
      std::clamp<int64_t>(int64_t{gpu.sm_count} * blocks_per_sm * config.warps() / partition_warps,
                          1, ceil_div<int64_t>(work.units * work.unit_steps, device::kFewestSteps));
  // Decoding is bound by memory and prefill by arithmetic. Five eighths of the SMs still read at
  // nearly full speed.
  const bool shares_gpu = !plan.launches.empty() && plan.launches.front().overlaps_previous;
  const int lanes = slice_lanes(config, partitions, work.units);
  const int64_t slices = ceil_div(shape.dim_v, 4 * int64_t{lanes});
  const int64_t combined_tokens = shape.packed() ? 1 : work.tokens;

  // A caller may ask for the workspace first, and then pad the heads.
  const int dim_v = device::round_up(static_cast<int>(shape.dim_v), device::kHeadDimStep);
  DecodeArguments sizes{};
  sizes.heads = divisor(shape.heads);
  sizes.unit_tokens = divisor(config.tokens());
  sizes.units_per_request = static_cast<int>(work.units_per_request);
  sizes.partition_warps = divisor(partition_warps);
  sizes.group_tiles = divisor(group_tiles);
  sizes.partitions = static_cast<int>(partitions);
  sizes.partitions_beside_prefill =
      shares_gpu ? ceil_div(sizes.partitions * 5, 8) : sizes.partitions;
  sizes.slot_bytes = std::min<int64_t>(work.tokens, config.tokens()) * shape.heads *
                     DecodeArguments::row_bytes(dim_v);
  sizes.slice_lanes = divisor(lanes);
  sizes.slices = divisor(slices);
  sizes.combined_tokens = divisor(combined_tokens);

  const int64_t slots = config.has_fixed_splits
                            ? std::min(work.units, partitions) * device::kMostFixedSplits
                            : work.units + partitions;
  const auto slots_at = device::round_up<std::size_t>(
      kWorkspaceHeaderBytes + work.units * sizeof(device::KvSplits), device::kChunkBytes);
  plan.workspace_bytes = slots_at + slots * sizes.slot_bytes;

  const auto on_blocks = [&](int64_t blocks) {
    return [=](const runtime::Kernel& kernel, const Call& call) {
      const Problem& problem = call.problem;
      DecodeArguments arguments = sizes;
      arguments.q = in_bytes(problem.q, problem.dtype);
      arguments.k = in_bytes(problem.k, problem.dtype);
      arguments.v = in_bytes(problem.v, problem.dtype);
      arguments.problem = call.arguments;
      arguments.tiles_taken = call.workspace();
      arguments.splits = call.workspace() + kWorkspaceHeaderBytes;
      arguments.slots = call.workspace() + slots_at;
      kernel.launch(blocks, &arguments, call.stream, {.is_dependent = true});
    };
  };
  const device::Variant variant = variant_for(shape);
  const KernelSpec split_kv{
      .kind = &kSplitKv.at(config.has_fixed_splits ? 1 : 0),
      .dtype = shape.dtype,
      .tiles = {config.d_head, config.rows, config.heads},
      .variant = variant,
      .threads = 32 * config.warps(),
      // With room for one block more, some SMs would get it while others are still busy.
      .shared_bytes =
          std::max(config.shared_bytes(), gpu.shared_bytes_per_sm / (blocks_per_sm + 1))};
  // Splits look alike, whatever the tiles and the masks that made them.
  const KernelSpec combine{.kind = &kCombine.at(config.has_fixed_splits ? 1 : 0),
                           .dtype = shape.dtype,
                           .variant = {.batching = variant.batching, .paged = shape.packed()},
                           .threads = DecodeArguments::kCombiningThreads};
  plan.launches.insert(
      plan.launches.begin(),
      {split_kv, on_blocks(ceil_div<int64_t>(partitions * partition_warps, config.warps()))});
  plan.launches.push_back(
      {combine, on_blocks(ceil_div<int64_t>(shape.batch * combined_tokens * shape.heads * slices,
                                            combine.threads / 32))});
}

}  // namespace tileattn::cuda::decode
