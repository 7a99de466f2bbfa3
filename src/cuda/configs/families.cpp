#include "cuda/configs/families.hpp"

#include "core/config/fields.hpp"
#include "cuda/configs/default_config.hpp"
#include "cuda/forward/ampere_forward.hpp"
#include "cuda/forward/forward_kernel.hpp"
#include "cuda/forward/hopper_forward.hpp"
#include "cuda/variant.hpp"
#include "device/shared/ampere_rules.hpp"
#include "device/shared/hopper_rules.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {

namespace ampere = device::ampere;
namespace hopper = device::hopper;

Footprint footprint_of(const Config& config) {
  if (const auto* fields = config.get_if<AmpereConfig>()) {
    return {fields->B_r, fields->B_c, ampere::threads(*fields), ampere::shared_bytes(*fields)};
  }
  const HopperConfig& fields = *config.get_if<HopperConfig>();
  return {fields.B_r, fields.B_c, hopper::threads(fields), hopper::shared_bytes(fields)};
}

Family best_family_for(const runtime::Gpu& gpu) {
  return gpu.capability == 90 ? Family::hopper : Family::ampere;
}

Family best_family_for(const runtime::Gpu& gpu, int d_head) {
  return d_head <= hopper::kLargestHeadDim ? best_family_for(gpu) : Family::ampere;
}

const char* broken_rule_on(const runtime::Gpu& gpu, const Config& config) {
  if (const auto* fields = config.get_if<AmpereConfig>()) {
    return ampere::broken_rule(*fields, gpu.shared_bytes_per_cta);
  }
  return best_family_for(gpu) == Family::hopper ? nullptr
                                                : "the hopper family needs compute capability 9.0";
}

int widest_head_on(const runtime::Gpu& gpu) {
  const Config widest = default_ampere_config({.d_head = device::kLargestHeadDim}, gpu);
  return broken_rule_on(gpu, widest) == nullptr ? widest.d_head() : widest.d_head() / 2;
}

void require_runnable(const Config& config, const runtime::Gpu& gpu) {
  const char* rule = broken_rule_on(gpu, config);
  if (rule == nullptr) return;
  const std::string gpu_text =
      concat(runtime::architecture_of(gpu.capability), " (", gpu.name, ")");
  if (config.family() == Family::hopper) {
    refuse("config ", config.str(), " cannot run on ", gpu_text, ": ", rule);
  }
  refuse("config ", config.str(), " cannot run on ", gpu_text, ": ", rule, ", but at d_head ",
         config.d_head(), " they take ", footprint_of(config).shared_bytes / 1024,
         " KiB, and it gives a block ", gpu.shared_bytes_per_cta / 1024, " KiB");
}

runtime::KernelSource source_for(const Problem& problem, const Config& config) {
  return forward_source(config, variant_for(problem, config));
}

void launch_forward(const Problem& problem, const Config& config, const runtime::Gpu& gpu,
                    void* stream) {
  with_fields(config, [&](const auto& fields) { launch(problem, fields, gpu, stream); });
}

}  // namespace tileattn::cuda
