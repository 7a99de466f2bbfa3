// The cost model that chooses GQA folding and split-KV for the Hopper forward pass.
//
// Its unit is the time that one SM spends on one key for a tile of 128 queries: about 11 ns at a
// head dim of 128. The constants follow from the plain kernels' speed and an H100's bandwidth.
#include <algorithm>
#include <cmath>

#include "cuda/sm90/family.hpp"

namespace tileattn::cuda::sm90 {
namespace {

constexpr double kUnitRows = 128;
constexpr double kStartingATile = 100;
constexpr double kKeysFromMemoryPerUnit = 61;   // by all SMs together
constexpr double kPartialRowsPerUnit = 30;      // written, and read again
constexpr double kCombiningLaunch = 250 * 128;  // divided by the head dim
constexpr double kFoldedSlowdown = 1.06;        // its tiles are not those of long sequences
constexpr double kWorthChanging = 0.85;         // the model is coarser than that
constexpr int kMostSplits = 64;
constexpr int kFewestSplitBlocks = 4;

struct Tiles {
  int queries;
  int heads;
  int keys;  ///< of a block
};

/// The work of a call, as far as its shape tells.
struct Work {
  Work(const ProblemShape& shape, Tiles tile)
      : block(tile.keys), rate(tile.queries * tile.heads / kUnitRows) {
    const auto batch = static_cast<double>(std::max<std::int64_t>(shape.batch, 1));
    const double queries = static_cast<double>(shape.seq_q) / (shape.packed() ? batch : 1);
    const double keys = static_cast<double>(shape.seq_k) / (shape.packed() ? batch : 1);
    // Sequences of mixed lengths waste half a tile each.
    const double per_head = shape.packed() ? std::max(queries / tile.queries + 0.5, 1.0)
                                           : std::ceil(queries / tile.queries);
    const double kv_heads = batch * static_cast<double>(shape.kv_heads);
    tiles = kv_heads * std::ceil(static_cast<double>(shape.group()) / tile.heads) * per_head;

    const bool is_banded = shape.features.causal && shape.lookback;
    const double band = is_banded
                            ? static_cast<double>(*shape.lookback + shape.lookahead) + tile.queries
                            : HUGE_VAL;
    const double hidden = shape.features.causal ? (per_head - 1) * tile.queries / 2 : 0;
    most_keys = std::min(static_cast<double>(shape.longest_k()), band);
    mean_keys = std::min(std::max(keys - hidden, keys / 2), band);
    memory_time = kv_heads * std::min(keys, band + queries) / kKeysFromMemoryPerUnit;
  }

  /// With the longest tile in `splits` parts, and shorter ones in parts of that length.
  [[nodiscard]] double time(int splits, int sms) const {
    const double parts = std::max(std::round(splits * mean_keys / std::max(most_keys, 1.0)), 1.0);
    const auto of_part = [&](double keys) {
      return rate * (kStartingATile + std::ceil(keys / block) * block);
    };
    // Equal tiles run in whole rounds. Unequal ones fill each other's gaps.
    const double rounds = tiles * parts / sms;
    const double busy =
        (mean_keys > 0.8 * most_keys ? std::ceil(rounds) : rounds) * of_part(mean_keys / parts);
    // Memory and arithmetic overlap, but not wholly where they take equally long.
    const double arithmetic = std::max(busy, of_part(most_keys / splits));
    return std::sqrt(std::hypot(arithmetic * arithmetic, memory_time * memory_time));
  }

  double block;
  double rate;
  double tiles;
  double most_keys;
  double mean_keys;
  double memory_time;
};

}  // namespace

std::optional<FoldedTiles> choose_folding(const HopperFamily& family, const ProblemShape& shape,
                                          const runtime::Gpu& gpu) {
  const device::Variant& features = shape.features;
  if (shape.batch_invariant || features.hides_keys() || (features.paged && shape.packed()))
    return std::nullopt;

  // The tuning table plays no part, so that tuning does not change the size of the workspace.
  ProblemClass kind = class_of(shape);
  const Footprint plain = family.footprint(family.default_config(kind, gpu));
  double best_time = kWorthChanging * Work(shape, {plain.B_r, 1, plain.B_c}).time(1, gpu.sm_count);

  kind.causal = false;
  kind.lengths = LengthClass::medium;
  const Config config = family.default_config(kind, gpu);
  const Footprint block = family.footprint(config);
  const auto rows =
      static_cast<double>(shape.batch_axis() * shape.heads) * static_cast<double>(shape.seq_q);
  std::optional<FoldedTiles> best;
  for (int heads = 1; heads <= block.B_r / 16 && heads < 2 * shape.group(); heads *= 2) {
    const Work work(shape, {block.B_r / heads, heads, block.B_c});
    const double blocks = std::ceil(work.most_keys / block.B_c);
    // Beyond a few rounds of tiles a split gains little, which also bounds the workspace.
    const double useful =
        std::min({4 * gpu.sm_count / work.tiles, blocks / kFewestSplitBlocks, double{kMostSplits}});
    const int most_splits = shape.has_workspace && !features.saves ? static_cast<int>(useful) : 1;
    for (int splits = 1; splits <= std::max(most_splits, 1); ++splits) {
      const double combining =
          splits == 1 ? 0 : kCombiningLaunch / shape.d_head() + splits * rows / kPartialRowsPerUnit;
      const double time = kFoldedSlowdown * work.time(splits, gpu.sm_count) + combining;
      if (time >= best_time) continue;
      best_time = time;
      // Where only the GPU knows the lengths, each tile splits as far as its own keys allow.
      const bool has_known_keys =
          !features.paged && !shape.has_key_range && (!shape.packed() || shape.max_seqlen_k);
      best = {config, heads, splits,
              has_known_keys ? std::max(static_cast<int>(std::ceil(blocks / splits)), 1)
                             : kFewestSplitBlocks};
    }
  }
  return best;
}

}  // namespace tileattn::cuda::sm90
