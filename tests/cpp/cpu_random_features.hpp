#pragma once

#include <cmath>
#include <cstdint>
#include <random>

#include "cpu_call.hpp"

namespace tileattn::cpu::test {

/// Turns on each feature with a chance of one in three.
inline void add_random_features(Call& call) {
  const Spec& spec = call.spec;
  AttentionOptions& options = call.options;
  std::mt19937 random(~spec.seed);
  const auto below = [&](std::int64_t limit) {
    return static_cast<std::int64_t>(random() % limit);
  };
  const auto sometimes = [&] { return below(3) == 0; };
  const auto real = [&] { return sometimes() ? DType::fp32 : spec.dtype; };
  const auto whole = [&] { return sometimes() ? DType::int64 : DType::int32; };
  const auto between = [&](double low, double high) {
    return
        [&, low, high](const Axes&) { return std::uniform_real_distribution(low, high)(random); };
  };
  const auto per_score = [&](DType dtype, auto value) {
    View view = call.operand(dtype, {spec.batch, spec.heads, spec.seq_q, spec.seq_k}, value);
    for (int axis = 0; axis < 4; ++axis) view.strides[axis] *= sometimes() ? 0 : 1;
    return view;
  };
  const auto keys = static_cast<double>(spec.seq_k);

  if (sometimes()) options.window.left = below(spec.seq_k);
  if (sometimes()) options.window.right = below(spec.seq_k);
  if (sometimes()) options.softcap = std::pow(10, below(5) - 1);
  if (sometimes()) {
    options.alibi_slopes = call.operand(real(), {spec.batch, spec.heads}, between(0, 0.03));
  }
  if (sometimes()) options.sinks = call.operand(real(), {spec.heads}, between(-2, 8));
  if (sometimes()) options.bias = per_score(real(), between(-3, 3));
  if (sometimes()) {
    options.mask = per_score(DType::boolean, [&](const Axes&) { return 100 * below(3); });
  }
  if (sometimes()) options.q_offset = below(spec.seq_k) - 5;
  if (sometimes()) options.q_offset = call.operand(whole(), {spec.batch}, between(-5, keys));
  if (sometimes()) {
    options.key_range = call.operand(whole(), {spec.batch, 2}, [&](const Axes& index) {
      return between(-0.2, 0.6)(index) * keys + (index[1] == 0 ? 0 : 0.6 * keys);
    });
  }
  if (sometimes()) call.drop(between(0, 0.5)({}), static_cast<std::int64_t>(random()) << 20);
}

}  // namespace tileattn::cpu::test
