#include "cuda/families.hpp"

#include <algorithm>
#include <array>

#include "cuda/decode/family.hpp"
#include "cuda/short/family.hpp"
#include "cuda/sm80/family.hpp"
#include "cuda/sm90/family.hpp"
#include "cuda/sparse/family.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {

// The lists are never destroyed, because other threads may still be calling while the process
// exits.
std::span<const KernelFamily* const> families() {
  static const auto all = std::to_array<const KernelFamily*>({
      new sm90::HopperFamily,
      new sm80::AmpereFamily,
      new decode::DecodeFamily,
      new short_sequences::ShortFamily,
      new sparse::SparseFamily,
  });
  return all;
}

std::span<const TiledFamily* const> tiled_families() {
  static const auto* const tiled = [] {
    auto* found = new std::vector<const TiledFamily*>;
    for (const KernelFamily* family : families()) {
      if (const auto* one = dynamic_cast<const TiledFamily*>(family)) found->push_back(one);
    }
    return found;
  }();
  return *tiled;
}

const TiledFamily& family_named(Family name) {
  const auto found = std::ranges::find(tiled_families(), name, &TiledFamily::name);
  if (found == tiled_families().end()) refuse("there is no kernel family ", static_cast<int>(name));
  return **found;
}

void require_runnable(const Config& config, const runtime::Gpu& gpu) {
  if (const std::string rule = broken_rule_on(gpu, config); !rule.empty()) {
    refuse("config ", config.str(), " cannot run on ", runtime::architecture_of(gpu.capability),
           " (", gpu.name, "): ", rule);
  }
}

}  // namespace tileattn::cuda
