#include "kernels.hpp"

#include <algorithm>
#include <array>

#include "cuda/families.hpp"
#include "cuda/forward_kernel.hpp"
#include "cuda/known_cards.hpp"
#include "cuda/selection.hpp"

namespace tileattn::compile_gate {
namespace {

constexpr std::array kArchitectures = {"sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"};

constexpr device::Variant kCausal{.causal = true};
constexpr std::array<device::Variant, 3> kOtherVariants = {
    {{}, {.narrow = true}, {.causal = true, .narrow = true}}};

std::vector<Config> default_configs(const runtime::Card& card) {
  std::vector<Config> configs;
  for (const cuda::ProblemClass& problem : cuda::all_problem_classes()) {
    std::vector<Config> of_class{cuda::default_ampere_config(problem, card)};
    if (cuda::best_family_for(card, problem.d_head) == Family::hopper) {
      of_class.emplace_back(cuda::default_hopper_config(problem));
    }
    for (const Config& config : of_class) {
      const bool runs = problem.d_head <= 256 || cuda::broken_rule_on(card, config) == nullptr;
      if (runs && std::ranges::find(configs, config) == configs.end()) configs.push_back(config);
    }
  }
  return configs;
}

GatedKernel kernel_of(const runtime::Card& card, const Config& config, device::Variant variant) {
  return {.card = card,
          .config = config.str(),
          .source = cuda::forward_source(config, variant),
          .shared_bytes = cuda::footprint_of(config).shared_bytes};
}

}  // namespace

std::vector<GatedKernel> default_kernels() {
  std::vector<GatedKernel> kernels;
  std::size_t turn = 0;
  for (std::size_t place = 0; place < kArchitectures.size(); ++place) {
    const runtime::Card& card = cuda::known_card(kArchitectures[place]);
    const std::vector<Config> configs = default_configs(card);
    for (const Config& config : configs) kernels.push_back(kernel_of(card, config, kCausal));
    for (std::size_t i = place; i < configs.size(); i += kArchitectures.size()) {
      kernels.push_back(
          kernel_of(card, configs[i], kOtherVariants[turn++ % kOtherVariants.size()]));
    }
  }
  return kernels;
}

std::vector<GatedKernel> sample_of_default_kernels() {
  constexpr std::size_t kStride = 17;  // a prime, so that it falls in step with no list of configs
  const std::vector<GatedKernel> all = default_kernels();
  std::vector<GatedKernel> sample;
  for (std::size_t i = 0; i < all.size(); i += kStride) sample.push_back(all[i]);
  return sample;
}

}  // namespace tileattn::compile_gate
