#include "cuda/backward/ampere_backward_defaults.hpp"

#include <algorithm>
#include <span>

#include "cuda/common/problem_class.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

using device::ampere::Kept;

struct Tiles {
  int d_head;
  int B_r;
  int B_c;
  int warps;
  int warp_rows;
  int stages;
  bool is_roomy;  ///< has registers to spare for a bias or a mask
};

// For each width the best come first, and the last need the least shared memory.
constexpr Tiles kForQueries[] = {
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

constexpr Tiles kForKeys[] = {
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

}  // namespace

device::BackwardConfig ampere_backward_config(const Problem& problem, device::Variant variant,
                                              Kept kept, const runtime::Gpu& gpu) {
  const int d_head = d_head_of(problem);
  const bool needs_room =
      variant.bias != device::Bias::none || variant.mask == device::Mask::per_score;
  using Table = std::span<const Tiles>;
  for (const Tiles& tiles : kept == Kept::queries ? Table(kForQueries) : Table(kForKeys)) {
    if (tiles.d_head != d_head || (needs_room && !tiles.is_roomy)) continue;
    const device::BackwardConfig config{.element = element_of(problem),
                                        .d_head = d_head,
                                        .B_r = tiles.B_r,
                                        .B_c = tiles.B_c,
                                        .warps = tiles.warps,
                                        .stages = tiles.stages,
                                        .warp_rows = tiles.warp_rows};
    const device::ampere::BackwardLayout plan(config, variant, kept);
    if (plan.shared_bytes <= gpu.shared_bytes_per_cta) return config;
  }
  refuse("the head dim is ", std::max(problem.dim, problem.dim_v),
         ", but the shared memory of the ", gpu.name,
         " holds the backward pass's tiles only up to 256");
}

}  // namespace tileattn::cuda
