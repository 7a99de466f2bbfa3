#include "core/shape.hpp"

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
    queries[3] = keys[3] = device::round_up<std::int64_t>(shape.dim, device::kHeadDimStep);
  }

  const auto view = [&](const Axes& axes) {
    return ConstView::contiguous(&shape, shape.dtype, axes, Device::cuda(gpu));  // never read
  };
  Problem problem = check_inputs({view(queries), view(keys), view(keys), {.causal = shape.causal}});
  problem.q.data = problem.k.data = problem.v.data = nullptr;
  problem.out = {nullptr, problem.q.batch_stride, problem.q.row_stride, problem.q.head_stride};
  return problem;
}

double useful_flops(const Problem& problem) {
  const auto keys = static_cast<double>(problem.seq_k);
  const auto queries = static_cast<double>(problem.seq_q);
  const double seeing = std::min(queries, keys);
  const double pairs = problem.causal ? seeing * (keys - (seeing - 1) / 2) : queries * keys;
  return 2 * pairs * static_cast<double>(problem.batch * problem.heads) *
         static_cast<double>(problem.dim + problem.dim_v);
}

}  // namespace tileattn
