#include "cuda/forward/forward_kernel.hpp"

#include <cctype>
#include <string>

#include "core/config/fields.hpp"
#include "cuda/configs/families.hpp"
#include "cuda/kernel_source.hpp"
#include "cuda/kernel_table.hpp"
#include "cuda/variant.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

struct Key {
  Config config;
  device::Variant variant;
  int gpu = 0;

  friend bool operator==(const Key&, const Key&) = default;

  [[nodiscard]] std::size_t hash() const {
    const Footprint block = footprint_of(config);
    std::size_t hash = gpu;
    for (const int field : {static_cast<int>(config.dtype()), config.d_head(), block.B_r, block.B_c,
                            int{variant.causal}, static_cast<int>(variant.batching)}) {
      hash = hash * 31 + field;
    }
    return hash;
  }
};

/// Spells out the config, so that a profiler's list of kernels says what ran.
std::string kernel_name(const Config& config, device::Variant variant) {
  std::string name = concat("tileattn_", name_of(config.family()), "_forward_", words_of(variant));
  const std::string text = config.str();
  for (const char letter : text.substr(text.find('('))) {
    if (std::isalnum(static_cast<unsigned char>(letter)) != 0) {
      name += letter;
    } else if (name.back() != '_') {
      name += '_';
    }
  }
  return name;
}

runtime::Kernel load(const Key& key, const runtime::Gpu& gpu) {
  require_runnable(key.config, gpu);
  const Footprint block = footprint_of(key.config);
  return {gpu, forward_source(key.config, key.variant), block.threads, block.shared_bytes};
}

}  // namespace

runtime::KernelSource forward_source(const Config& config, device::Variant variant) {
  const std::string_view family = name_of(config.family());
  const std::string type = concat(type_name_of(config.family()), "Forward<",
                                  tileattn::cpp_literal(config), ", ", cpp_literal(variant), '>');
  return instantiate(kernel_name(config, variant), concat(family, "_forward"), type,
                     concat("tileattn/", family, "_config.hpp"));
}

const runtime::Kernel& forward_kernel(const Problem& problem, const Config& config,
                                      const runtime::Gpu& gpu) {
  static KernelTable<Key> kernels;
  const Key key{config, variant_for(problem, config), gpu.index};
  return kernels.find_or_load(key, [&] { return load(key, gpu); });
}

}  // namespace tileattn::cuda
