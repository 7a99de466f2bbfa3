#include "cuda/configs/ampere_space.hpp"

#include "cuda/configs/config_product.hpp"
#include "cuda/configs/selection.hpp"
#include "cuda/tools/known_gpus.hpp"
#include "device/shared/ampere_rules.hpp"

namespace tileattn::cuda {
namespace {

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

  const ProblemClass long_unmasked{dtype, d_head, false, LengthClass::lengthy};
  rungs.emplace_back(default_ampere_config(long_unmasked, known_gpu("H100")));
  return rungs;
}

}  // namespace

std::vector<Config> ampere_space(Space space, DType dtype, int d_head) {
  const auto base = base_config<AmpereConfig>(dtype, d_head);
  return space == Space::ladder ? ladder(dtype, d_head) : product(space, base);
}

}  // namespace tileattn::cuda
