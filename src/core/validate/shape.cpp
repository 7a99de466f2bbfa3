#include <algorithm>

#include "core/describe.hpp"
#include "core/validate/attention.hpp"
#include "device/shared/variant.hpp"
#include "util/text.hpp"

namespace tileattn {

Problem problem_of(const Shape& shape, int gpu) {
  Axes queries{shape.batch, shape.seq_q, shape.heads, shape.dim};
  Axes keys{shape.batch, shape.seq_k.value_or(shape.seq_q), shape.kv_heads.value_or(shape.heads),
            shape.dim};
  if (std::min(std::ranges::min(queries), std::ranges::min(keys)) < 1) {
    refuse("every size must be at least 1, but q has shape ", queries, " and k ", keys);
  }
  if (shape.dim < device::kLargestHeadDim) {
    queries[3] = keys[3] = device::round_up<std::int64_t>(
        shape.dim, shape.dtype == DType::e4m3 ? device::kChunkBytes : device::kHeadDimStep);
  }

  const auto view = [&](const Axes& axes) {
    return ConstView::contiguous(&shape, shape.dtype, axes, Device::cuda(gpu));  // never read
  };
  ConstView values = view(keys);
  values.shape[3] = std::min<std::int64_t>(keys[3], device::kLargestValueDim);
  Problem problem = check_inputs({view(queries), view(keys), values, {.causal = shape.causal}});
  problem.q.data = problem.k.data = problem.v.data = nullptr;
  problem.out = {nullptr, problem.q.batch_stride, problem.q.row_stride, problem.q.head_stride};
  return problem;
}

double visible_pairs(std::int64_t seq_q, std::int64_t seq_k, std::optional<std::int64_t> left,
                     std::optional<std::int64_t> right) {
  const auto triangle = [](std::int64_t side) {
    const double length = std::max(static_cast<double>(side), 0.0);
    return length * (length + 1) / 2;
  };
  // The pairs whose key lies at most `reach` after its query.
  const auto up_to = [&](std::int64_t reach) {
    reach = std::clamp(reach, -seq_k, seq_q);
    return triangle(seq_k + reach) - triangle(seq_k + reach - seq_q) - triangle(reach);
  };
  return up_to(right.value_or(seq_q)) - up_to(-left.value_or(seq_k) - 1);
}

double useful_flops(const Problem& problem) {
  const double pairs =
      visible_pairs(problem.seq_q, problem.seq_k, {}, problem.causal ? 0 : problem.seq_q);
  return 2 * pairs * static_cast<double>(problem.batch * problem.heads) *
         static_cast<double>(problem.dim + problem.dim_v);
}

}  // namespace tileattn
