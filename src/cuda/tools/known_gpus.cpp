#include "cuda/tools/known_gpus.hpp"

#include <array>
#include <cstdint>
#include <string>

#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

runtime::Gpu product(const char* name, int capability, int sm_count, int shared_kib_per_sm,
                     std::int64_t l2_mib) {
  constexpr int kReservedKibPerCta = 1;
  return {.name = name,
          .capability = capability,
          .sm_count = sm_count,
          .shared_bytes_per_cta = (shared_kib_per_sm - kReservedKibPerCta) << 10,
          .shared_bytes_per_sm = shared_kib_per_sm << 10,
          .l2_bytes = l2_mib << 20};
}

/// What all spellings of a name share: "sm_90a" gives "90a", and "GeForce RTX 4090" gives "4090".
std::string essence_of(std::string_view name) {
  std::string essence = letters_and_digits(name);
  for (const std::string_view prefix : {"nvidia", "geforce", "rtx", "jetson", "agx", "sm"}) {
    if (essence.starts_with(prefix)) essence.erase(0, prefix.size());
  }
  return essence;
}

}  // namespace

std::span<const runtime::Gpu> known_gpus() {
  static const std::array gpus = {
      product("A100", 80, 108, 164, 40),           //
      product("RTX 3090", 86, 82, 100, 6),         //
      product("Jetson AGX Orin", 87, 16, 164, 4),  //
      product("RTX 4090", 89, 128, 100, 72),       //
      product("H100", 90, 132, 228, 50),           //
      product("B200", 100, 148, 228, 126),         //
      product("RTX 5090", 120, 170, 100, 96),
  };
  return gpus;
}

const runtime::Gpu& known_gpu(std::string_view name) {
  const std::string wanted = essence_of(name);
  std::string choices;
  for (const runtime::Gpu& gpu : known_gpus()) {
    const std::string number = concat(gpu.capability);
    const bool has_a_variant = gpu.capability >= 90;
    if (wanted == essence_of(gpu.name) || wanted == number ||
        (has_a_variant && wanted == number + 'a')) {
      return gpu;
    }
    choices += concat(choices.empty() ? "" : ", ", runtime::architecture_of(gpu.capability), " (",
                      gpu.name, ')');
  }
  refuse("the architecture or GPU must be one of ", choices, ", but got \"", name, '"');
}

}  // namespace tileattn::cuda
