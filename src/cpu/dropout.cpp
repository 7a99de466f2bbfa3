// Not in simd/, which may not call the shared generator's inline functions.

#include "cpu/dropout.hpp"

#include "device/shared/dropout.hpp"

namespace tileattn::cpu {

void draw_dropout_gains(const Problem& problem, std::int64_t sample, std::int64_t head,
                        std::int64_t query, Span keys, float* gains) {
  using device::u32;
  const device::DropoutDraws draws(*problem.seed, static_cast<u32>(sample), static_cast<u32>(head));
  const auto rate = device::DropoutRate::of(problem.dropout);
  auto key = static_cast<u32>(keys.begin);
  for (std::int64_t i = 0; i < keys.end - keys.begin; ++i) {
    gains[i] = rate.keeps(draws(static_cast<u32>(query), key++)) ? rate.gain : 0;
  }
}

}  // namespace tileattn::cpu
