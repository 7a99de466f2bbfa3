// The Hopper family's costs, default tiles and search space, from measurements on an H100.
#include <algorithm>
#include <cmath>

#include "cuda/common/cost.hpp"
#include "cuda/sm90/family.hpp"
#include "device/shared/hopper_backward_rules.hpp"
#include "device/shared/invariance.hpp"
#include "util/text.hpp"

namespace tileattn::cuda::sm90 {
namespace {

/// With fewer, a call whose heads are wider than 64 is bound by memory.
constexpr int kMemoryBoundKeys = 768;

/// A third warpgroup hides more of the softmax, but its tile wastes much of a short sequence.
/// Narrow heads leave it room for larger blocks, unless features need the registers.
HopperConfig with_three_warpgroups(DType dtype, int d_head, bool is_plain) {
  const bool has_room = is_plain && d_head <= 64;
  return {.dtype = dtype,
          .d_head = d_head,
          .B_r = 192,
          .B_c = has_room        ? 128
                 : d_head == 128 ? 80
                                 : 96,
          .stages = 3,
          .q_in_registers = d_head <= 64 && !has_room,
          .overlap = has_room};
}

bool needs_registers(device::Variant features) {
  return features.softcap || features.alibi || features.dropout || features.paged ||
         features.score_mod || features.folded || features.fp8 == device::Fp8::kv;
}

/// Up to 128 columns the softmax sets the pace. At 256 shared memory does, so Q leaves it.
HopperConfig fp8_config(int d_head, bool is_tall) {
  HopperConfig config{.dtype = DType::e4m3, .d_head = d_head, .B_c = 128};
  if (d_head == 192) return config;
  if (d_head > 192) {
    config.B_c = 64;
    config.stages = 3;
    config.q_in_registers = true;
  } else if (is_tall) {
    config.B_r = 192;
    config.B_c = d_head == 64 ? 128 : 96;
    config.stages = d_head == 64 ? 3 : 2;
    config.q_in_registers = d_head == 64;
    config.overlap = d_head > 64;
  } else {
    config.q_in_registers = config.overlap = true;
    config.pingpong = false;
  }
  return config;
}

/// The nearest config whose blocks are those of batch invariance.
HopperConfig with_invariant_blocks(HopperConfig config, device::Variant features) {
  const int keys = device::invariant_block_keys(config.d_head);
  if (config.B_c == keys && (config.B_r == 128 || !needs_registers(features))) return config;
  config.B_r = 128;
  config.B_c = keys;
  config.q_in_registers = config.d_head <= 128;
  config.overlap = config.d_head == 128;
  config.stages = config.d_head == 128 ? 2 : 3;
  if (config.d_head == 96) config.cluster = 2;
  return config;
}

/// Masks mostly have blocks of 64 or 128, which other tiles would straddle. Two warpgroups also
/// have the registers for a score function of any size.
HopperConfig for_functions(const HopperConfig& usual) {
  HopperConfig config{.dtype = usual.dtype, .d_head = usual.d_head};
  config.B_c = config.d_head <= 128 ? 128 : 64;
  config.stages = config.d_head < 128 ? 3 : 2;
  config.overlap = config.d_head <= 128;
  return config;
}

HopperConfig wide_config(DType dtype, int d_head) {
  return {.dtype = dtype,
          .d_head = d_head,
          .B_r = device::hopper::kWarpgroupRows,
          .B_c = device::hopper::kWarpgroupRows,
          .stages = device::hopper::kWideStages,
          .q_in_registers = true,
          .pingpong = false,
          .cluster = 2};
}

}  // namespace

HopperConfig tallest_config(DType dtype, int d_head) {
  return dtype == DType::e4m3 ? fp8_config(d_head, true)
                              : with_three_warpgroups(dtype, d_head, true);
}

// A block of the mask is skipped only if the rest of the kernel's block is hidden too. With 64
// keys, a tile visits 23% of a random mask that keeps an eighth, and with 128 it visits 41%.
HopperConfig for_lists(HopperConfig config, const ProblemShape& shape) {
  if (shape.has_fine_blocks && !shape.features.invariant && config.B_c > 64) {
    config.B_c = 64;
    config.stages = 3;
  }
  return config;
}

double HopperFamily::cost(const ProblemShape& shape, const runtime::Gpu& gpu) const {
  if (shape.is_backward) return tiled_backward_time(shape);
  return std::min(overlapped(choose_tiles(*this, shape, gpu).time, memory_time(shape)),
                  tiled_forward_time(shape, gpu.sm_count));
}

Config HopperFamily::default_config(const ProblemClass& kind, const runtime::Gpu& /*gpu*/) const {
  if (device::hopper::is_wide(kind.d_head)) return wide_config(kind.dtype, kind.d_head);
  if (kind.dtype == DType::e4m3)
    return fp8_config(kind.d_head, kind.lengths == LengthClass::lengthy ||
                                       (kind.d_head == 64 && kind.lengths == LengthClass::medium));
  HopperConfig config{.dtype = kind.dtype, .d_head = kind.d_head};
  const bool is_long = kind.lengths == LengthClass::lengthy;
  if (kind.d_head > 128) {
    config.B_c = kind.d_head == 192 ? 96 : 64;  // the most that shared memory holds
    config.cluster = is_long ? 2 : 1;
    return config;
  }
  if (is_long && kind.d_head < 128) return tallest_config(kind.dtype, kind.d_head);
  config.overlap = is_long || kind.d_head <= 64;
  config.q_in_registers = !is_long;
  config.B_c = 128;
  config.stages = kind.d_head == 128 ? 2 : 3;
  // At 96 columns TMA copies half lines, and too slowly for a block to fetch its own keys.
  config.cluster = kind.d_head == 96 || (kind.d_head == 128 && kind.causal && !is_long) ? 2 : 1;
  return config;
}

Config HopperFamily::config_for(const ProblemShape& shape, const runtime::Gpu& gpu) const {
  constexpr double kWorthOtherTiles = 0.95;
  ProblemClass kind = class_of(shape);
  if (kind.d_head > 128) return TiledFamily::config_for(shape, gpu);
  // The overlap holds each stage for longer, which costs nothing once arithmetic sets the pace.
  const bool has_one_length = !shape.is_typical && !shape.ragged() && !shape.lookback;
  if (kind.d_head == 128 && kind.dtype != DType::e4m3 && has_one_length &&
      std::min(shape.seq_q, shape.seq_k) >= kMemoryBoundKeys)
    kind.lengths = LengthClass::lengthy;
  const bool is_long = kind.lengths == LengthClass::lengthy;
  const Config tallest = adapted(tallest_config(kind.dtype, kind.d_head), shape.features);
  // Many small boxes come late, and need the third stage that shorter blocks leave room for.
  if (is_long && shape.loads_small_boxes()) return tallest;
  const Config usual = adapted(default_config(kind, gpu), shape.features);
  if (shape.is_typical || shape.packed() || shape.features.paged) return usual;

  // Other tiles may waste less: 150 tokens fit one of 192 rows, and need two of 128.
  kind.lengths = LengthClass::medium;
  const Config other = is_long ? adapted(default_config(kind, gpu), shape.features) : tallest;
  const auto time_of = [&](const Config& config) {
    const Footprint block = footprint(config, shape.features);
    return Tiling(shape, block.B_r, block.B_c).estimate(gpu.sm_count).time;
  };
  return time_of(other) < kWorthOtherTiles * time_of(usual) ? other : usual;
}

Config HopperFamily::adapted(const Config& config, device::Variant features) const {
  HopperConfig fields = *config.get_if<HopperConfig>();
  if (device::hopper::is_wide(fields.d_head)) return fields;
  if (fields.dtype == DType::e4m3) {
    if (needs_registers(features) && (fields.B_r > 128 || fields.d_head > 128))
      fields.q_in_registers = false;
    return fields;
  }
  // A mask of keys is free here: most of its blocks cost one vote. But in a narrow head it takes
  // the registers that the overlap needs.
  if (fields.d_head <= 64 && features.mask != device::Mask::none) fields.overlap = false;
  const int bytes_per_score = operand_bytes_per_score(features);
  if (bytes_per_score == 0 && features.invariant) return with_invariant_blocks(fields, features);
  if (bytes_per_score == 0 && (features.score_mod || features.mask_mod))
    return for_functions(fields);
  if (bytes_per_score == 0) {
    const bool outlasts_overlap =
        (features.softcap || features.alibi) && fields.overlap && fields.d_head == 128;
    const bool is_cramped = needs_registers(features) && fields.B_r == 192 && fields.B_c == 128;
    return outlasts_overlap || is_cramped
               ? with_three_warpgroups(fields.dtype, fields.d_head, false)
               : fields;
  }
  constexpr int kMostTileRegisters = 192;
  HopperConfig roomy{.dtype = fields.dtype, .d_head = fields.d_head};
  const auto registers = [&] {
    return device::hopper::tile_registers(roomy) + roomy.B_c * bytes_per_score / 8;
  };
  while (registers() > kMostTileRegisters || device::hopper::broken_rule(roomy) != nullptr) {
    roomy.B_c -= 32;
  }
  return roomy;
}

std::vector<Config> HopperFamily::space(Space space, DType dtype, int d_head) const {
  if (space != Space::hopper) return {};
  if (device::hopper::is_wide(d_head)) {
    if (dtype == DType::e4m3) return {};
    std::vector candidates{wide_config(dtype, d_head)};
    vary(candidates, &HopperConfig::cluster, {1, 2});
    vary(candidates, &HopperConfig::persistent, {true, false});
    return {candidates.begin(), candidates.end()};
  }
  std::vector candidates{HopperConfig{.dtype = dtype, .d_head = d_head}};
  vary(candidates, &HopperConfig::B_r, {128, 192});
  vary(candidates, &HopperConfig::B_c, {64, 80, 96, 112, 128, 160, 176, 208, 256});
  vary(candidates, &HopperConfig::stages, {2, 3});
  vary(candidates, &HopperConfig::q_in_registers, {false, true});
  // The product of these would be hundreds of kernels, so each is tried alone.
  for (const HopperConfig& plain : std::vector(candidates)) {
    candidates.emplace_back(plain).pingpong = false;
    candidates.emplace_back(plain).overlap = true;
    candidates.emplace_back(plain).cluster = 2;
    candidates.emplace_back(plain).persistent = false;
  }
  std::erase_if(candidates, [](const HopperConfig& candidate) {
    return device::hopper::broken_rule(candidate) != nullptr;
  });
  return {candidates.begin(), candidates.end()};
}

device::Pairing choose_pairing(const ProblemShape& shape, int tiles, const runtime::Gpu& gpu) {
  using enum device::Pairing;
  // The tiles of a short chunk on a long context are about equally long.
  const std::int64_t keys = shape.is_top_left ? shape.seq_q : shape.seq_k;
  if (!shape.is_triangular() || keys > 3 * shape.seq_q) return singly;
  // A ramp fetches its keys twice. That costs more than it saves where memory sets the pace, unless
  // the last round of pairs would leave many SMs idle.
  const bool is_memory_bound = keys < kMemoryBoundKeys && shape.dim > 64;
  const double rounds = tiles / (2.0 * gpu.sm_count);
  return is_memory_bound && std::ceil(rounds) < 1.1 * rounds ? pairs : pairs_then_ramp;
}

device::BackwardConfig fused_config(const ProblemShape& shape) {
  device::BackwardConfig config{
      .element = shape.element(), .d_head = shape.d_head(), .B_r = 64, .B_c = 128};
  config.stages = config.d_head == 128 ? 2 : 3;
  if (config.d_head > 64 || device::hopper::needs_room(shape.features)) return config;
  // A third warpgroup saves a third of the traffic in dQ, but wastes much of a short sequence.
  if (shape.features.invariant || shape.longest_k() >= (shape.features.causal ? 384 : 1024)) {
    config.B_c = 192;
    config.stages = 4;
  } else {
    config.B_r = 128;
    config.stages = 2;
  }
  return config;
}

device::BackwardConfig keys_config(const ProblemShape& shape) {
  if (shape.is_wide())
    return {.element = shape.element(), .d_head = shape.d_head(), .B_r = 64, .B_c = 64};
  // The second warpgroup lags behind the first, so with two stages a load has only half a step.
  return {.element = shape.element(),
          .d_head = shape.d_head(),
          .B_r = 64,
          .B_c = 64,
          .stages = shape.d_head() == 256 ? 2 : 3};
}

device::BackwardConfig queries_config(const ProblemShape& shape) {
  if (shape.is_wide()) return keys_config(shape);
  return {.element = shape.element(),
          .d_head = shape.d_head(),
          .B_r = 128,
          .B_c = 64,
          .stages = 2,
          .v_stages = shape.d_head() == 256 ? 1 : 2};
}

}  // namespace tileattn::cuda::sm90
