#include "cpu/gradient_sums.hpp"

#include <algorithm>
#include <cstddef>

#include "core/describe.hpp"
#include "cpu/dispatch.hpp"
#include "util/threads.hpp"

namespace tileattn::cpu {
namespace {

enum Axis { kBatch, kHead, kRow, kKey };

Axes strides_of(const SummedGradient& gradient) {
  return {gradient.batch_stride, gradient.head_stride, gradient.row_stride, gradient.key_stride};
}

/// Calls `visit(offset, other_offset)` for each run of keys in `shape`, under two sets of strides.
template <class Visit>
void for_each_row(const Axes& shape, const Axes& strides, const Axes& other_strides, Visit visit) {
  for (std::int64_t batch = 0; batch < shape[kBatch]; ++batch) {
    for (std::int64_t head = 0; head < shape[kHead]; ++head) {
      for (std::int64_t row = 0; row < shape[kRow]; ++row) {
        const auto offset = [&](const Axes& steps) {
          return batch * steps[kBatch] + head * steps[kHead] + row * steps[kRow];
        };
        visit(offset(strides), offset(other_strides));
      }
    }
  }
}

}  // namespace

GradientSums::GradientSums(const Problem& problem, const SummedGradient& gradient)
    : gradient_(gradient) {
  const Axes scores{problem.packed() ? 1 : problem.batch, problem.heads, problem.seq_q,
                    problem.seq_k};
  gradient_shape_ = scores;
  for (const Axis axis : {kBatch, kHead, kRow, kKey}) {
    if (strides_of(gradient)[axis] == 0) gradient_shape_[axis] = 1;
  }

  if (gradient.key_stride == 0) {
    shape_ = {scores[kBatch], scores[kHead], scores[kRow], 1};
  } else if (gradient.row_stride == 0) {
    shape_ = {scores[kBatch], scores[kHead], 1, scores[kKey]};
  } else {
    shape_ = gradient_shape_;
    is_shared_ = shape_ != scores;
  }

  strides_ = shape_;
  std::int64_t size = 1;
  for (const Axis axis : {kKey, kRow, kHead, kBatch}) {
    strides_[axis] = shape_[axis] > 1 ? size : 0;
    size *= shape_[axis];
  }
  sums_.resize(size);
}

bool GradientSums::is_shared() const { return is_shared_; }

void GradientSums::add(std::int64_t batch, std::int64_t head, std::int64_t row,
                       std::int64_t first_key, const float* terms, std::int64_t count,
                       std::int64_t stride) {
  const std::int64_t key_stride = strides_[kKey];
  float* const sums = &sums_[batch * strides_[kBatch] + head * strides_[kHead] +
                             row * strides_[kRow] + first_key * key_stride];
  for (std::int64_t i = 0; i < count; ++i) sums[i * key_stride] += terms[i * stride];
}

void GradientSums::write(const InstructionSet& isa) const {
  // How many of the sums make up one element of the gradient, along each axis.
  Axes parts = shape_;
  for (const Axis axis : {kBatch, kHead, kRow}) {
    if (gradient_shape_[axis] > 1) parts[axis] = 1;
  }

  const std::int64_t keys = gradient_shape_[kKey];
  std::vector<double> totals(keys);
  std::vector<float> rounded(keys);
  for_each_row(gradient_shape_, strides_, strides_of(gradient_), [&](auto from, auto to) {
    poll_interrupt();
    std::ranges::fill(totals, 0);
    for_each_row(parts, strides_, strides_, [&](auto part, auto /*same*/) {
      for (std::int64_t key = 0; key < keys; ++key) totals[key] += sums_[from + part + key];
    });
    std::ranges::copy(totals, rounded.begin());
    isa.narrow(rounded.data(), keys, gradient_.dtype,
               static_cast<std::byte*>(gradient_.data) + to * size_of(gradient_.dtype),
               gradient_.key_stride);
  });
}

}  // namespace tileattn::cpu
