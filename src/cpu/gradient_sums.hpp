#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.hpp"
#include "tileattn/view.hpp"

namespace tileattn::cpu {

struct InstructionSet;

/// The fp32 sums behind the gradient of a bias or of sinks, which start at zero.
///
/// Unless the gradient has an element for each query and key, sequences and heads get sums of their
/// own, which write() adds up. If it has no key axis, so does each query. Hence two tasks add to
/// the same sum only for the same key, and the schedule can order that.
class GradientSums {
 public:
  GradientSums(const Problem& problem, const SummedGradient& gradient);

  /// Whether tasks of different sequences or KV heads add to the same sums.
  [[nodiscard]] bool is_shared() const;

  /// Adds `count` terms, which lie `stride` apart, for the keys from `first_key` on. `row` is a row
  /// of q.
  void add(std::int64_t batch, std::int64_t head, std::int64_t row, std::int64_t first_key,
           const float* terms, std::int64_t count, std::int64_t stride);

  /// Overwrites the gradient.
  void write(const InstructionSet& isa) const;

 private:
  SummedGradient gradient_;

  // Each along (batch, heads, seq_q, seq_k).
  Axes gradient_shape_;
  Axes shape_;
  Axes strides_;

  bool is_shared_ = false;
  std::vector<float> sums_;
};

}  // namespace tileattn::cpu
