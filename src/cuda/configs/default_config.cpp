#include "cuda/configs/default_config.hpp"

#include <algorithm>

#include "device/shared/ampere_rules.hpp"

namespace tileattn::cuda {
namespace {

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

AmpereConfig measured(const ProblemClass& problem) {
  const Measured* row = std::ranges::find_if(kOnHopper, [&](const Measured& candidate) {
    return candidate.d_head == problem.d_head && candidate.causal == problem.causal;
  });
  const Tiles& tiles = row->by_length_class[static_cast<int>(problem.lengths)];
  return {.dtype = problem.dtype,
          .d_head = problem.d_head,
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

AmpereConfig by_rule_of_thumb(const ProblemClass& problem, const runtime::Gpu& gpu) {
  AmpereConfig small{.dtype = problem.dtype, .d_head = problem.d_head};
  if (problem.d_head == 256) small.Q_mma_load_K_tiles = 2;  // all of Q would not fit beside O
  if (problem.lengths == LengthClass::brief) return small;

  // Warps of 32 rows use each fragment of K and V twice, but only narrow heads leave room for them.
  AmpereConfig large = small;
  large.B_r = 128;
  if (problem.d_head >= 96) large.Q_mma_load_K_tiles = 2;
  if (problem.d_head > 128) {
    if (problem.lengths == LengthClass::medium) return small;
    large.n_warps = 8;
  }
  return device::ampere::shared_bytes(large) <= gpu.shared_bytes_per_cta ? large : small;
}

}  // namespace

bool has_measured_defaults(const runtime::Gpu& gpu) { return gpu.capability == 90; }

AmpereConfig default_ampere_config(const ProblemClass& problem, const runtime::Gpu& gpu) {
  if (problem.d_head > 256) return smallest(problem.dtype, problem.d_head);
  return has_measured_defaults(gpu) ? measured(problem) : by_rule_of_thumb(problem, gpu);
}

AmpereConfig adapted(const AmpereConfig& config, const ExtraWork& work) {
  return work.bytes_per_score == 0 ? config : smallest(config.dtype, config.d_head);
}

}  // namespace tileattn::cuda
