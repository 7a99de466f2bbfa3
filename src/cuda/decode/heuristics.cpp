// The decode family's tiles, schedules and costs, from measurements on an H100.
#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/common/cost.hpp"
#include "cuda/decode/family.hpp"
#include "device/shared/occupancy.hpp"

namespace tileattn::cuda::decode {
namespace {

using device::ceil_div;
using std::int64_t;

/// Of a work tile. Warps cannot share keys if a mask has them cleared, or beyond 96 KiB.
int most_rows(const ProblemShape& shape) {
  if (shape.features.hides_keys()) return DecodeConfig::kWarpRows;
  return shape.d_head() <= 128 ? DecodeConfig::kMostRows : DecodeConfig::kMostRows / 2;
}

DecodeConfig config_within(int row_limit, const ProblemShape& shape) {
  const auto power_of_two = [](int64_t wanted, int most) {
    return static_cast<int>(std::bit_ceil<std::uint64_t>(std::min<int64_t>(wanted, most)));
  };
  const int heads = power_of_two(shape.group(), differs_by_head(shape.features) ? 8 : row_limit);
  const int rows = shape.mixed() ? std::max(heads, DecodeConfig::kWarpRows)
                                 : std::max(power_of_two(heads * most_tokens(shape), row_limit), 8);
  DecodeConfig config{
      .element = shape.element(), .d_head = shape.d_head(), .rows = rows, .heads = heads};
  if (shape.features.invariant) {
    constexpr int kRingBytes = 96 * 1024;
    config.ring = 2 * DecodeConfig::kStages;  // first, because key_bytes() depends on having one
    config.ring = std::min(config.ring, kRingBytes / config.key_bytes());
  }
  // Warps that share keys would each widen them all, and a mask's check reads 16-bit elements.
  config.keeps_fp8 =
      int{shape.has_fp8_keys() && config.tile_warps() == 1 && !shape.features.hides_keys()};
  return config;
}

/// Whether each segment of a batch-invariant call can have an SM to itself.
bool has_few_segments(const ProblemShape& shape, const DecodeConfig& config,
                      const runtime::Gpu& gpu) {
  const auto segments = ceil_div<int64_t>(shape.seq_k, device::kSegmentKeys);
  return shape.batch * head_tiles(shape, config) * segments <= gpu.sm_count;
}

/// A block that has its SM to itself is bound by its instructions, so other warps make its copies.
DecodeConfig fitted_to(const runtime::Gpu& gpu, DecodeConfig config, const ProblemShape& shape) {
  if (!config.is_invariant()) return config;
  if (has_few_segments(shape, config, gpu)) {
    config.loaders = config.warps();
    config.ring = 4;
  }
  while (config.shared_bytes() > gpu.shared_bytes_per_cta && config.ring > 2) --config.ring;
  return config;
}

double time_of(const DecodeConfig& config, DecodeSchedule schedule, const ProblemShape& shape,
               const runtime::Gpu& gpu) {
  constexpr double kLaunch = 3.1;
  constexpr double kCombining = 2.4;
  constexpr double kTile = 3.2;
  constexpr double kTileRow = 0.04;
  constexpr double kStep = 0.24;
  constexpr double kStepPerCopiedKey = 5e-3;
  constexpr double kStepPerElement = 9e-5;  // of its keys
  constexpr double kSplitRow = 3.6e-4;
  constexpr double kFewSplits = 64;  // with more, a tile is combined in narrow slices
  constexpr double kMergingInBlock = 0.4;
  constexpr double kMergingInMemory = 1.15;   // all SMs wait for that at once
  constexpr double kRestartingBlocks = 1.02;  // which leaves an SM without loads
  constexpr double kSharingAnSm = 1.7;
  constexpr double kBarriers = 1.25;  // of warps that share keys, unless another block fills them
  constexpr double kReadingL2 = 0.7;  // against reading memory
  constexpr double kUnevenSms = 0.3;
  constexpr double kWave = 0.64;  // of unsplit tiles, to start and to write

  const int key_warps = schedule.divides_keys ? config.warps() : 1;
  const auto passes = static_cast<double>(token_tiles(shape, config));
  const double request_tiles = passes * static_cast<double>(head_tiles(shape, config));
  const auto group_tiles = static_cast<double>(ceil_div<int64_t>(shape.group(), config.heads));
  const double segment = device::segment_blocks(config.keys());
  const double barriers = config.tile_warps() > 1 ? kBarriers : 1;
  const auto rows = static_cast<double>(rows_in_use(shape, config));
  const double band =
      static_cast<double>(shape.lookback.value_or(shape.seq_k) + most_tokens(shape));
  const int resident = gpu.sm_count * blocks_per_sm(shape, config, gpu) * config.warps() /
                       config.tile_warps() / key_warps;
  const double copying = config.loaders > 0 ? 0 : kStepPerCopiedKey / config.tile_warps();
  const double step =
      (kStep + (copying + kStepPerElement * config.d_head / std::sqrt(config.column_warps())) *
                   config.keys()) /
      key_warps;
  const double start = kLaunch + (schedule.divides_keys ? kMergingInBlock : 0);
  return expected_time(shape, [&](const Batch& batch) {
    double tiles = 0;
    double steps = 0;
    double longest = 0;
    double memory = 0;
    for (const auto [count, queries, all_keys] : batch) {
      const double keys = std::min(all_keys, band);
      tiles += count * request_tiles;
      steps += count * request_tiles * std::ceil(keys / config.keys());
      longest = std::max(longest, std::ceil(keys / config.keys()));
      memory += count * passes * keys * memory_time_of_key(shape);
    }
    memory *= std::max(kReadingL2 * group_tiles, 1.0);
    if (config.is_invariant() && !config.merges_in_registers() && longest > segment)
      memory *= kMergingInMemory;
    const double starts = tiles * (kTile + rows * kTileRow) / resident;
    if (schedule.is_unsplit) {
      const double waves = tiles / resident;
      // While the SMs that have one tile more finish it, the others stand still. A third tile
      // cannot even start before another has ended.
      if (schedule.divides_keys && waves > 1)
        memory *= 1 + kUnevenSms * (waves > 2 ? 2 : 1) * (std::ceil(waves) / waves - 1);
      if (schedule.divides_keys && waves > 3) memory *= kRestartingBlocks;
      const double shared = std::max(kSharingAnSm / barriers * steps * step / resident, starts / 2);
      const double walk = std::max(longest * step, waves > 1 ? shared : 0);
      const double soft_maximum = std::sqrt(std::hypot(walk * walk, memory * memory));
      return start + soft_maximum + kWave * waves;
    }
    if (schedule.divides_keys) memory *= kRestartingBlocks;
    // A batch-invariant split is a whole segment.
    const double chain = config.is_invariant() ? std::min(longest, segment) * step : 0;
    const double arithmetic = std::max(steps * step * barriers / resident + starts, chain);
    const double splits = config.is_invariant()
                              ? std::min<double>(tiles, resident) * std::ceil(longest / segment)
                              : std::min<double>(steps / device::kFewestSteps, resident) +
                                    std::min<double>(tiles, resident);
    return start + kCombining + overlapped(arithmetic, memory) +
           splits * rows * kSplitRow * std::max(splits / tiles / kFewSplits, 1.0);
  });
}

/// A small unsplit call is bound by its instructions rather than by memory. A prefetch of a tile
/// with many rows then only delays the blocks that start late, and so does a fourth warp where
/// blocks share an SM.
DecodeSchedule trimmed(DecodeSchedule schedule, const DecodeConfig& config,
                       const ProblemShape& shape, const runtime::Gpu& gpu) {
  constexpr double kSmall = 15;
  const double memory = static_cast<double>(shape.batch * shape.seq_k) * memory_time_of_key(shape);
  if (!schedule.is_unsplit || memory > kSmall) return schedule;
  schedule.prefetches = config.rows < DecodeConfig::kWarpRows;
  schedule.is_thin = schedule.divides_keys && config.warps() == 4 &&
                     shape.batch * head_tiles(shape, config) > gpu.sm_count;
  return schedule;
}

}  // namespace

// In a mixed batch the tiled family may take some shorter requests, which must not change the
// workspace.
int64_t most_tokens(const ProblemShape& shape) {
  const int64_t tokens = shape.mixed() ? kMostQueries : shape.longest_q();
  return std::clamp<int64_t>(tokens, 1, std::max<int64_t>(shape.seq_q, 1));
}

DecodeConfig config_for(const ProblemShape& shape) {
  return config_within(most_rows(shape), shape);
}

// One or two large tiles leave each SM's split to the combine kernel. Smaller ones read the keys
// again, but their warps can merge in the block.
std::vector<DecodeConfig> configs_for(const ProblemShape& shape) {
  const DecodeConfig largest = config_for(shape);
  const bool has_few_tiles =
      most_tokens(shape) == 1 && shape.batch * head_tiles(shape, largest) <= 2;
  if (largest.row_warps() == 1 || !has_few_tiles) return {largest};
  return {largest, config_within(DecodeConfig::kWarpRows, shape)};
}

int64_t rows_in_use(const ProblemShape& shape, const DecodeConfig& config) {
  return std::min<int64_t>(config.heads * most_tokens(shape), config.rows);
}

int blocks_that_fit(const DecodeConfig& config, const runtime::Gpu& gpu) {
  return device::blocks_in_shared(gpu.shared_bytes_per_sm, config.shared_bytes());
}

// Four warps keep an SM's share of the memory busy, unless their stages are small. More would only
// leave more splits.
int blocks_per_sm(const ProblemShape& shape, const DecodeConfig& config, const runtime::Gpu& gpu) {
  if (config.is_invariant())
    return std::clamp(blocks_that_fit(config, gpu), 1,
                      has_few_segments(shape, config, gpu) ? 1 : 2);
  const bool has_small_stages =
      (config.tile_warps() > 1 && config.d_head <= 64) ||
      (shape.has_fp8_keys() && (config.keeps_fp8 == 0 || config.key_bytes() < 4096));
  const int warps = has_small_stages ? 8 : 4;
  return std::clamp(blocks_that_fit(config, gpu), 1, warps / config.warps());
}

int64_t head_tiles(const ProblemShape& shape, const DecodeConfig& config) {
  return shape.kv_heads * ceil_div<int64_t>(shape.group(), config.heads);
}

int64_t token_tiles(const ProblemShape& shape, const DecodeConfig& config) {
  return ceil_div<int64_t>(most_tokens(shape), config.tokens());
}

TimedSchedule fastest_schedule(const ProblemShape& shape, const runtime::Gpu& gpu) {
  TimedSchedule best{{}, {}, HUGE_VAL};
  for (DecodeConfig config : configs_for(shape)) {
    config = fitted_to(gpu, config, shape);
    const auto consider = [&](DecodeSchedule schedule) {
      if (const double time = time_of(config, schedule, shape, gpu); time < best.time)
        best = {config, trimmed(schedule, config, shape, gpu), time};
    };
    consider({});
    if (shape.mixed()) continue;
    // In a packed batch the combine kernel has other work too.
    const bool may_be_unsplit = !shape.packed() && shape.seq_q <= config.tokens();
    if (may_be_unsplit) consider({.is_unsplit = true});
    if (!config.can_divide_keys()) continue;
    // An SM has one such tile at a time, so it would stand still at the start of each further one.
    if (shape.batch * head_tiles(shape, config) <= gpu.sm_count) consider({.divides_keys = true});
    if (may_be_unsplit) consider({.divides_keys = true, .is_unsplit = true});
  }
  return best;
}

// In a short call, two more launches and their uneven ends cost more than the overlap saves.
bool DecodeFamily::gains_beside(double tiled_time, const ProblemShape& shape) const {
  constexpr double kShortCall = 75;
  constexpr double kFilled = 0.5;  // of the requests' room in the cache
  const double keys = kFilled * static_cast<double>(shape.batch) * static_cast<double>(shape.seq_k);
  return std::max(tiled_time, keys * memory_time_of_key(shape)) > kShortCall;
}

double DecodeFamily::cost(const ProblemShape& shape, const runtime::Gpu& gpu) const {
  // The estimates are coarse. Where they are about equal, this kernel has been the faster if the
  // keys are most of a call's bytes, and the slower if it reads them twice.
  constexpr double kDoubt = 0.05;
  const TimedSchedule fastest = fastest_schedule(shape, gpu);
  const bool has_many_keys = shape.seq_k >= 16 * shape.group() * most_tokens(shape);
  const bool reads_twice = token_tiles(shape, fastest.config) > 1;
  const double bias = reads_twice ? 1 + kDoubt : has_many_keys ? 1 - kDoubt : 1;
  return bias * overlapped(fastest.time, memory_time(shape));
}

}  // namespace tileattn::cuda::decode
