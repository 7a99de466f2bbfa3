// The Ampere family's costs, default tiles and search spaces.
#include <algorithm>
#include <cmath>
#include <span>

#include "cuda/common/cost.hpp"
#include "cuda/sm80/family.hpp"
#include "device/shared/ampere_rules.hpp"
#include "device/shared/invariance.hpp"
#include "util/text.hpp"

namespace tileattn::cuda::sm80 {
namespace {

/// How many times as long as the Hopper family it takes on an H100.
constexpr double kCostOnHopper = 1.9;

struct Tiles {
  int B_r;
  int B_c;
  int n_warps;
  int Q_mma_load_K_tiles;
};

struct Measured {
  int d_head;
  bool causal;
  Tiles by_length_class[3];
};

/// The fastest of the promising tiles on an H100, in bf16; fp16 runs at the same rates. The short
/// class was measured without a mask.
constexpr Measured kOnHopper[] = {
    {32, false, {{64, 128, 4, 0}, {64, 128, 4, 0}, {64, 128, 4, 0}}},
    {32, true, {{64, 128, 4, 0}, {64, 128, 4, 0}, {128, 64, 4, 0}}},
    {64, false, {{64, 64, 4, 0}, {128, 64, 4, 2}, {128, 64, 4, 0}}},
    {64, true, {{64, 64, 4, 0}, {128, 64, 4, 2}, {128, 64, 4, 0}}},
    {96, false, {{64, 128, 4, 0}, {128, 64, 4, 2}, {128, 64, 4, 2}}},
    {96, true, {{64, 128, 4, 0}, {128, 64, 4, 2}, {128, 32, 4, 0}}},
    {128, false, {{64, 128, 4, 0}, {128, 64, 4, 2}, {128, 64, 4, 2}}},
    {128, true, {{64, 128, 4, 0}, {128, 64, 4, 2}, {128, 64, 4, 2}}},
    {192, false, {{64, 128, 4, 0}, {64, 64, 4, 0}, {128, 128, 8, 0}}},
    {192, true, {{64, 128, 4, 0}, {64, 64, 4, 0}, {128, 128, 8, 0}}},
    {256, false, {{64, 64, 4, 2}, {64, 64, 4, 2}, {64, 32, 4, 0}}},
    {256, true, {{64, 64, 4, 2}, {64, 64, 4, 2}, {64, 32, 4, 0}}},
};

AmpereConfig measured(const ProblemClass& kind) {
  const Measured* row = std::ranges::find_if(kOnHopper, [&](const Measured& candidate) {
    return candidate.d_head == kind.d_head && candidate.causal == kind.causal;
  });
  const Tiles& tiles = row->by_length_class[static_cast<int>(kind.lengths)];
  return {.dtype = kind.dtype,
          .d_head = kind.d_head,
          .B_r = tiles.B_r,
          .B_c = tiles.B_c,
          .n_warps = tiles.n_warps,
          .Q_mma_load_K_tiles = tiles.Q_mma_load_K_tiles};
}

/// Warps of 16 rows, and for wide heads few keys.
AmpereConfig smallest(DType dtype, int d_head) {
  return {.dtype = dtype,
          .d_head = d_head,
          .B_c = d_head < 256 ? 64 : 32,
          .Q_mma_load_K_tiles = d_head <= 128 ? 0 : 2};
}

AmpereConfig by_rule_of_thumb(const ProblemClass& kind, const runtime::Gpu& gpu) {
  AmpereConfig small{.dtype = kind.dtype, .d_head = kind.d_head};
  if (kind.d_head == 256) small.Q_mma_load_K_tiles = 2;  // all of Q would not fit beside O
  if (kind.lengths == LengthClass::brief) return small;

  // Warps of 32 rows use each fragment of K and V twice, but only narrow heads leave room for them.
  AmpereConfig large = small;
  large.B_r = 128;
  if (kind.d_head >= 96) large.Q_mma_load_K_tiles = 2;
  if (kind.d_head > 128) {
    if (kind.lengths == LengthClass::medium) return small;
    large.n_warps = 8;
  }
  return device::ampere::shared_bytes(large) <= gpu.shared_bytes_per_cta ? large : small;
}

AmpereConfig default_tiles(const ProblemClass& kind, const runtime::Gpu& gpu) {
  if (kind.d_head > 256) return smallest(kind.dtype, kind.d_head);
  return has_measured_defaults(gpu) ? measured(kind) : by_rule_of_thumb(kind, gpu);
}

/// In the smallest tiles, which waste least of short packed sequences. Several such blocks share an
/// SM, and so hide each other's search for their sequence. Other calls have no use for them.
double time_in_smallest_tiles(const ProblemShape& shape, const runtime::Gpu& gpu) {
  constexpr double kOfHopperTiles = 2.3;
  constexpr double kOfMemory = 1.4;
  if (!shape.packed() || shape.features.paged || shape.features.invariant || shape.is_typical ||
      shape.d_head() > 128)
    return HUGE_VAL;
  const AmpereConfig tiles = smallest(shape.dtype, shape.d_head());
  const double arithmetic = Tiling(shape, tiles.B_r, tiles.B_c).estimate(gpu.sm_count).time;
  return std::max(kOfHopperTiles * arithmetic, kOfMemory * memory_time(shape));
}

struct BackwardTiles {
  int d_head;
  int B_r;
  int B_c;
  int warps;
  int warp_rows;
  int stages;
  bool is_roomy;  ///< has registers to spare for a bias or a mask
};

// For each width the best come first, and the last need the least shared memory.
constexpr BackwardTiles kForQueries[] = {
    {32, 128, 64, 4, 32, 2, false},   //
    {32, 128, 32, 4, 32, 2, true},    //
    {64, 128, 32, 4, 32, 2, false},   //
    {64, 64, 64, 4, 16, 2, true},     //
    {96, 128, 32, 4, 32, 2, false},   //
    {96, 64, 32, 4, 16, 2, true},     //
    {128, 128, 32, 4, 32, 2, false},  //
    {128, 64, 32, 4, 16, 2, true},    //
    {192, 128, 64, 8, 16, 2, false},  //
    {192, 128, 32, 8, 16, 2, true},   //
    {192, 64, 32, 4, 16, 2, true},    //
    {256, 128, 64, 8, 32, 1, false},  //
    {256, 128, 32, 8, 16, 1, true},   //
    {256, 64, 32, 4, 16, 1, true},    //
    {512, 64, 32, 8, 16, 1, true},    //
    {512, 32, 32, 4, 16, 1, true},
};

constexpr BackwardTiles kForKeys[] = {
    {32, 32, 128, 4, 32, 2, false},  //
    {32, 32, 64, 4, 16, 2, true},    //
    {64, 32, 128, 4, 32, 2, false},  //
    {64, 32, 64, 4, 16, 2, true},    //
    {96, 64, 64, 4, 32, 2, false},   //
    {96, 32, 64, 4, 16, 2, true},    //
    {128, 64, 64, 4, 32, 2, false},  //
    {128, 32, 64, 4, 16, 2, true},   //
    {192, 64, 64, 8, 16, 2, false},  //
    {192, 32, 64, 8, 16, 2, true},   //
    {192, 16, 64, 8, 16, 2, true},   //
    {256, 64, 64, 8, 32, 2, false},  //
    {256, 32, 64, 8, 16, 2, true},   //
    {256, 16, 32, 4, 16, 2, true},   //
    {512, 32, 32, 8, 16, 2, true},   //
    {512, 32, 32, 8, 16, 1, true},
};

/// Q stays in registers at 64 x 64, and only there: 128 rows leave no room for it.
bool is_classic(const AmpereConfig& config) {
  const bool keeps_q = config.Q_mma_load_K_tiles == 0;
  return config.n_warps == 4 && config.B_c <= 64 &&
         keeps_q == (config.B_r == 64 && config.B_c == 64);
}

std::vector<Config> product(Space space, const AmpereConfig& base) {
  std::vector candidates{base};
  vary(candidates, &AmpereConfig::B_r, {64, 128});
  vary(candidates, &AmpereConfig::B_c, {32, 64, 128});
  vary(candidates, &AmpereConfig::n_warps, {4, 8});
  vary(candidates, &AmpereConfig::Q_mma_load_K_tiles, {0, 2});
  vary(candidates, &AmpereConfig::K_mma_load_K_tiles, {0, 2});
  vary(candidates, &AmpereConfig::V_mma_load_K_tiles, {0, 2});
  vary(candidates, &AmpereConfig::mma_double_buffer_loads, {false, true});
  vary(candidates, &AmpereConfig::optimized_softmax, {false, true});

  std::erase_if(candidates, [&](const AmpereConfig& candidate) {
    return device::ampere::broken_rule(candidate) != nullptr ||
           (space == Space::classic && !is_classic(candidate));
  });
  return {candidates.begin(), candidates.end()};
}

std::vector<Config> ladder(DType dtype, int d_head) {
  AmpereConfig rung{.dtype = dtype,
                    .d_head = d_head,
                    .eager_load_blocks = false,
                    .swizzled = false,
                    .K_mma_load_K_tiles = 0,
                    .V_mma_load_K_tiles = 0,
                    .optimized_softmax = false};
  std::vector<Config> rungs{rung};
  const auto climb = [&](auto value, auto... fields) {
    ((rung.*fields = value), ...);
    rungs.emplace_back(rung);
  };
  climb(true, &AmpereConfig::swizzled);
  climb(true, &AmpereConfig::eager_load_blocks);
  climb(2, &AmpereConfig::Q_mma_load_K_tiles, &AmpereConfig::K_mma_load_K_tiles,
        &AmpereConfig::V_mma_load_K_tiles);
  climb(true, &AmpereConfig::mma_double_buffer_loads);
  climb(true, &AmpereConfig::optimized_softmax);

  rungs.emplace_back(default_tiles({dtype, d_head, false, LengthClass::lengthy},
                                   {.name = "H100", .capability = 90}));
  return rungs;
}

}  // namespace

double AmpereFamily::cost(const ProblemShape& shape, const runtime::Gpu& gpu) const {
  if (shape.is_backward) return kCostOnHopper * tiled_backward_time(shape);
  return std::min(kCostOnHopper * tiled_forward_time(shape, gpu.sm_count),
                  time_in_smallest_tiles(shape, gpu));
}

Config AmpereFamily::config_for(const ProblemShape& shape, const runtime::Gpu& gpu) const {
  const bool is_short =
      time_in_smallest_tiles(shape, gpu) < kCostOnHopper * tiled_forward_time(shape, gpu.sm_count);
  const Config usual = TiledFamily::config_for(shape, gpu);
  // Where the invariant blocks of a wide head do not fit, no other family takes that head.
  const bool is_too_large = shape.is_wide() && !broken_rule(usual, gpu).empty();
  return is_short || is_too_large ? smallest(shape.dtype, shape.d_head()) : usual;
}

Config AmpereFamily::default_config(const ProblemClass& kind, const runtime::Gpu& gpu) const {
  return default_tiles(kind, gpu);
}

Config AmpereFamily::adapted(const Config& config, device::Variant features) const {
  AmpereConfig small = smallest(config.dtype(), config.d_head());
  if (operand_bytes_per_score(features) > 0) return small;
  if (!features.invariant) return config;
  small.B_c = device::invariant_block_keys(small.d_head);
  return small;
}

std::vector<Config> AmpereFamily::space(Space space, DType dtype, int d_head) const {
  if (dtype == DType::e4m3) return {};
  if (space == Space::ladder) return ladder(dtype, d_head);
  if (space != Space::classic && space != Space::full) return {};
  return product(space, {.dtype = dtype, .d_head = d_head});
}

device::BackwardConfig backward_config(const ProblemShape& shape, device::ampere::Kept kept,
                                       const runtime::Gpu& gpu) {
  const bool needs_room = operand_bytes_per_score(shape.features) > 0;
  using Table = std::span<const BackwardTiles>;
  for (const BackwardTiles& tiles :
       kept == device::ampere::Kept::queries ? Table(kForQueries) : Table(kForKeys)) {
    if (tiles.d_head != shape.d_head() || (needs_room && !tiles.is_roomy)) continue;
    const device::BackwardConfig config{.element = shape.element(),
                                        .d_head = tiles.d_head,
                                        .B_r = tiles.B_r,
                                        .B_c = tiles.B_c,
                                        .warps = tiles.warps,
                                        .stages = tiles.stages,
                                        .warp_rows = tiles.warp_rows};
    const int bytes = device::ampere::BackwardLayout(config, shape.variant(), kept).shared_bytes;
    if (bytes <= gpu.shared_bytes_per_cta) return config;
  }
  refuse("the head dim is ", std::max(shape.dim, shape.dim_v), ", but the shared memory of the ",
         gpu.name, " holds the backward pass's tiles only up to 256");
}

}  // namespace tileattn::cuda::sm80
