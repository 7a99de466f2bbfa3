// The choice of GQA folding and split-KV for the Hopper forward pass.
#include <algorithm>
#include <cmath>
#include <vector>

#include "cuda/common/cost.hpp"
#include "cuda/sm90/family.hpp"

namespace tileattn::cuda::sm90 {
namespace {

constexpr double kWorthChanging = 0.95;             // the estimates are coarser than that
constexpr double kWorthChangingBesideDecode = 0.8;  // whose loads slow folded tiles more
constexpr double kWorthFewerHeads = 0.98;           // which waste more on requests that are short

/// Of the workspace's slots.
int split_rows_per_sm(const ProblemShape& shape) {
  constexpr int kUsual = 768;  // more splits gain little
  if (!shape.has_workspace) return 0;
  const int usual = shape.is_wide() ? kUsual / 4 : kUsual;
  if (!shape.features.invariant) return usual;
  // Each segment needs a slot. Under a window the scheduler's count of them would be too rough, and
  // a split takes dropout's gain before its merge.
  return shape.lookback || shape.features.dropout ? 0 : 2 * usual;
}

/// What a folded call takes beyond the estimate for its tiles, in microseconds.
double overhead(const ProblemShape& shape, const HopperConfig& config,
                const Tiling::Estimate& estimate) {
  constexpr double kOfTime = 0.02;
  constexpr double kDrawingTile = 0.6;      // which the static schedule of a dense batch saves
  constexpr double kCrampedEpilogue = 1.2;  // of three warpgroups, which have few registers
  constexpr double kCrampedSplit = 0.015;   // the same for each column of a KV split
  constexpr double kReadingLength = 0.035;  // to balance the KV splits
  const double of_round =
      (shape.ragged() ? 0 : kDrawingTile) + (config.B_r > 128 ? kCrampedEpilogue : 0);
  const bool balances = shape.ragged() && estimate.slots > 0;
  const bool writes_cramped = config.B_r > 128 && estimate.slots > 0;
  return kOfTime * estimate.time + of_round * (estimate.rounds - 1) +
         (writes_cramped ? kCrampedSplit * config.d_head : 0) +
         (balances ? kReadingLength * static_cast<double>(shape.batch) : 0);
}

/// With the number of heads in a tile that takes least time, which mostly means fewest empty rows.
Tiling fullest_tiling(const ProblemShape& shape, const Footprint& block) {
  const auto group = static_cast<int>(shape.group());
  int best = 1;
  double least = HUGE_VAL;
  for (int most = std::min(group, block.B_r); most > 0;) {
    const int heads = device::ceil_div(group, device::ceil_div(group, most));  // as even as can be
    most = heads - 1;
    const Tiling tiling(shape, block.B_r, block.B_c, heads);
    if (tiling.queries() == 0) continue;
    if (const double time = tiling.total_time(); time < kWorthFewerHeads * least) {
      best = heads;
      least = time;
    }
  }
  return {shape, block.B_r, block.B_c, best};
}

}  // namespace

std::vector<HopperConfig> folded_configs(const HopperFamily& family, const ProblemShape& shape,
                                         const runtime::Gpu& gpu) {
  device::Variant features = shape.features;
  features.folded = true;
  const bool has_plain_scores =
      !features.softcap && !features.scores_differ_by_head() && !features.invariant;
  // That of long sequences has the overlap, for which small boxes would come too late.
  const bool overlaps = shape.d_head() == 128 && shape.q_dtype() != DType::e4m3 &&
                        has_plain_scores && !shape.loads_small_boxes();
  const LengthClass lengths = overlaps ? LengthClass::lengthy : LengthClass::medium;
  std::vector plain{family.default_config({shape.q_dtype(), shape.d_head(), false, lengths}, gpu)};
  if (shape.d_head() <= 128) plain.emplace_back(tallest_config(shape.q_dtype(), shape.d_head()));

  std::vector<HopperConfig> configs;
  for (const Config& each : plain) {
    HopperConfig config = *family.adapted(each, features).get_if<HopperConfig>();
    config.cluster = 1;
    if (configs.empty() || config.B_r != configs.front().B_r) configs.push_back(config);
  }
  return configs;
}

ForwardTiles choose_tiles(const HopperFamily& family, const ProblemShape& shape,
                          const runtime::Gpu& gpu) {
  // The tuning table plays no part, so that tuning does not change the size of the workspace.
  const Footprint plain = family.footprint(family.config_for(shape, gpu), shape.features);
  const auto plain_time = [&](const Footprint& block) {
    return Tiling(shape, block.B_r, block.B_c).estimate(gpu.sm_count).time;
  };
  ForwardTiles best{.time = plain_time(plain)};
  // Plain tiles cannot take key_indices. A wide head on a cache has no decode kernel beside them.
  const bool must_fold = shape.features.sparse || (shape.is_wide() && shape.features.paged);
  if (must_fold) best.time = HUGE_VAL;
  // Folded tiles have no lists, and would visit every block.
  if ((shape.is_typical || shape.wants_lists()) && !must_fold) return best;

  const bool has_known_lengths = !shape.ragged();
  const double worth_changing = shape.mixed() ? kWorthChangingBesideDecode : kWorthChanging;
  for (const HopperConfig& config : folded_configs(family, shape, gpu)) {
    const Tiling tiling = fullest_tiling(shape, family.footprint(config, shape.features));
    const int most_slots = split_rows_per_sm(shape) / config.B_r * gpu.sm_count;
    const Tiling::Estimate estimate = tiling.estimate(gpu.sm_count, most_slots);
    if (tiling.heads() == 1 && estimate.slots == 0 && !must_fold) continue;
    // Large tiles are too coarse to even out the load by splits.
    if (config.B_r > 128 && estimate.slots > 0 && !estimate.is_even) continue;
    const double time = estimate.time + overhead(shape, config, estimate);
    if (time >= (best.folded ? 1 : worth_changing) * best.time) continue;
    // The estimate does not know a tuned plain config, so folding itself must be the gain.
    if (has_known_lengths && config.B_r > plain.B_r &&
        time >= worth_changing * plain_time(family.footprint(config, shape.features)))
      continue;
    // Where only the GPU knows the lengths, it may find a use for more splits.
    const bool may_split_more = !has_known_lengths && estimate.slots > 0;
    best = {time, FoldedTiles{.config = config,
                              .heads = tiling.heads(),
                              .queries = tiling.queries(),
                              .slots = may_split_more ? most_slots : estimate.slots,
                              .split_blocks = has_known_lengths ? estimate.split_blocks : 0,
                              .key_memory = tiling.key_memory(),
                              .split_size = tiling.split_size()}};
  }
  return best;
}

bool HopperFamily::suits_decodes(const ProblemShape& shape, const runtime::Gpu& gpu) const {
  const std::optional<FoldedTiles> folded = choose_tiles(*this, shape, gpu).folded;
  return folded && folded->slots > 0 && folded->heads == shape.group();
}

}  // namespace tileattn::cuda::sm90
