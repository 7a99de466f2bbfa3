// The list of families, and what tools ask of a config without knowing its family.
#pragma once

#include <span>

#include "cuda/common/family.hpp"

namespace tileattn::cuda {

std::span<const KernelFamily* const> families();
std::span<const TiledFamily* const> tiled_families();

const TiledFamily& family_named(Family name);

/// What keeps the config off the GPU; empty if nothing does.
inline std::string broken_rule_on(const runtime::Gpu& gpu, const Config& config) {
  return family_named(config.family()).broken_rule(config, gpu);
}

/// Throws, with that rule, if there is one.
void require_runnable(const Config& config, const runtime::Gpu& gpu);

}  // namespace tileattn::cuda
