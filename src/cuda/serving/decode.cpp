#include "cuda/serving/decode.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/forward_arguments.hpp"
#include "cuda/serving/decode_kernels.hpp"
#include "cuda/variant.hpp"
#include "device/shared/variant.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

using device::ceil_div;
using device::DecodeArguments;
using device::DecodeConfig;
using device::Divisor;
using std::int64_t;

/// Of a unit with all the keys that a request can have.
int64_t most_steps(const Problem& problem, const DecodeConfig& config) {
  return device::kStartingSteps +
         std::max<int64_t>(ceil_div<int64_t>(problem.seq_k, config.keys()), 1);
}

/// The kernels count steps, rows and slots in 32 bits.
bool is_countable(const Problem& problem, const DecodeConfig& config) {
  const int64_t tokens = std::min<int64_t>(problem.seq_q, most_decoded(problem));
  const int64_t units = problem.batch * ceil_div<int64_t>(tokens, config.tokens());
  const int64_t per_unit = std::max(
      {most_steps(problem, config), problem.heads * tokens, int64_t{device::kMostFixedSplits}});
  return static_cast<double>(units) * static_cast<double>(per_unit) < 0x1p30;
}

/// What follows from the shapes. The lengths are known only on the GPU.
struct DecodePlan {
  DecodePlan(const Problem& problem, const runtime::Gpu& gpu) : config(decode_config(problem)) {
    tokens = std::min<int64_t>(problem.seq_q, most_decoded(problem));
    units_per_request = ceil_div<int64_t>(tokens, config.tokens());
    group_tiles = ceil_div<int64_t>(problem.heads / problem.kv_heads, config.heads);
    partition_warps = problem.kv_heads * group_tiles;

    units = problem.batch * units_per_request;
    if (!is_countable(problem, config)) {
      refuse("q has ", problem.batch, " requests of ", problem.heads, " heads and up to ",
             problem.seq_k, " keys, which is too much for one GPU call; split the batch");
    }
    const int64_t warps = int64_t{gpu.sm_count} * blocks_per_sm(config, gpu) * config.warps();
    partitions = std::clamp<int64_t>(
        warps / partition_warps, 1,
        ceil_div<int64_t>(units * most_steps(problem, config), device::kFewestSteps));

    const int64_t slots = config.has_fixed_splits
                              ? std::min(units, partitions) * device::kMostFixedSplits
                              : units + partitions;
    // A caller may ask for the workspace first, and then pad the heads.
    const int dim_v = device::round_up(static_cast<int>(problem.dim_v), device::kHeadDimStep);
    slot_bytes = std::min<int64_t>(tokens, config.tokens()) * problem.heads *
                 DecodeArguments::row_bytes(dim_v);
    slots_at = device::round_up<int64_t>(
        kTileCounterBytes + units * int64_t{sizeof(device::KvSplits)}, device::kChunkBytes);
    bytes = slots_at + slots * slot_bytes;
  }

  /// Narrow enough to load a unit's pieces at once, if all units are alike. Of fixed pieces a slice
  /// has 32 columns.
  [[nodiscard]] int slice_lanes() const {
    if (config.has_fixed_splits) return 8;
    const auto rounds =
        ceil_div<std::uint64_t>(partitions / units + 1, DecodeArguments::kSplitsAtOnce);
    return std::max(32 / static_cast<int>(std::bit_ceil(rounds)), 2);
  }

  DecodeConfig config;
  int64_t tokens;  ///< of a request, at most
  int64_t units_per_request;
  int64_t units;
  int64_t group_tiles;
  int64_t partition_warps;
  int64_t partitions;
  int64_t slot_bytes;
  int64_t slots_at;
  int64_t bytes;
};

Divisor divisor(int64_t value) { return Divisor(static_cast<int>(value)); }

}  // namespace

bool may_decode(const Problem& problem) {
  return problem.batch > 0 && (problem.packed() ? 1 : problem.seq_q) <= most_decoded(problem);
}

bool suits_decode(const Problem& problem) {
  constexpr int64_t kFewKeys = 256;  // which are not worth a second launch
  return !problem.packed() && may_decode(problem) && problem.seq_k > kFewKeys &&
         problem.seed == nullptr && !problem.saves() && !scales_first(problem) &&
         is_countable(problem, decode_config(problem));
}

std::size_t decode_workspace_bytes(const Problem& problem, const runtime::Gpu& gpu) {
  return DecodePlan(problem, gpu).bytes;
}

DecodeLaunch::DecodeLaunch(const Problem& problem, const runtime::Gpu& gpu, bool makes_room)
    : decode_(decode_kernel(problem, gpu)), combine_(combining_kernel(problem, gpu)) {
  const DecodePlan plan(problem, gpu);
  const int64_t slices = ceil_div<int64_t>(problem.dim_v, 4 * int64_t{plan.slice_lanes()});
  const int64_t combined_tokens = problem.packed() ? 1 : plan.tokens;
  // These still read at nearly the full speed of the memory.
  const int64_t fewer_teams = ceil_div<int64_t>(plan.partitions * 5, 8);
  auto* const workspace = static_cast<char*>(problem.workspace);
  arguments_ = {
      .q = in_bytes<const char>(problem.q),
      .k = in_bytes<const char>(problem.k),
      .v = in_bytes<const char>(problem.v),
      .problem = forward_problem(problem),
      .heads = divisor(problem.heads),
      .unit_tokens = divisor(plan.config.tokens()),
      .units_per_request = static_cast<int>(plan.units_per_request),
      .partition_warps = divisor(plan.partition_warps),
      .group_tiles = divisor(plan.group_tiles),
      .partitions = static_cast<int>(plan.partitions),
      .partitions_beside_prefill = static_cast<int>(makes_room ? fewer_teams : plan.partitions),
      .tiles_taken = workspace,
      .splits = workspace + kTileCounterBytes,
      .slots = workspace + plan.slots_at,
      .slot_bytes = plan.slot_bytes,
      .slice_lanes = divisor(plan.slice_lanes()),
      .slices = divisor(slices),
      .combined_tokens = divisor(combined_tokens)};
  decode_blocks_ = ceil_div<int64_t>(plan.partitions * plan.partition_warps, plan.config.warps());
  combine_blocks_ = ceil_div<int64_t>(problem.batch * combined_tokens * problem.heads * slices,
                                      DecodeArguments::kCombiningThreads / 32);
}

void DecodeLaunch::launch_pieces(void* stream) const {
  decode_.launch(decode_blocks_, &arguments_, stream, {.is_dependent = true});
}

void DecodeLaunch::launch_combining(void* stream) const {
  combine_.launch(combine_blocks_, &arguments_, stream, {.is_dependent = true});
}

}  // namespace tileattn::cuda
