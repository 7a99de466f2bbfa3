#include "cuda/common/problem_class.hpp"

#include <algorithm>

#include "device/shared/variant.hpp"

namespace tileattn::cuda {

device::Element element_of(const Problem& problem) {
  return problem.dtype == DType::fp16 ? device::Element::fp16 : device::Element::bf16;
}

int d_head_of(const Problem& problem) {
  return device::native_head_dim(std::max(problem.dim, problem.dim_v));
}

bool is_triangular(const Problem& problem) {
  return problem.causal && problem.lookback.value_or(problem.seq_k) > problem.seq_k / 2;
}

ProblemClass class_of(const Problem& problem) {
  std::int64_t shorter = std::min(problem.max_seqlen_q.value_or(problem.seq_q),
                                  problem.max_seqlen_k.value_or(problem.seq_k));
  if (problem.causal && problem.lookback) {
    shorter = std::min(shorter, *problem.lookback + 1 + problem.lookahead);
  }
  return {.dtype = problem.dtype,
          .d_head = d_head_of(problem),
          .causal = problem.causal,
          .lengths = shorter <= 64     ? LengthClass::brief
                     : shorter <= 1024 ? LengthClass::medium
                                       : LengthClass::lengthy};
}

std::vector<ProblemClass> all_problem_classes() {
  using enum LengthClass;
  std::vector<ProblemClass> classes;
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    for (int d = device::native_head_dim(1); d != 0; d = device::native_head_dim(d + 1)) {
      for (const bool causal : {false, true}) {
        for (const LengthClass lengths : {brief, medium, lengthy}) {
          classes.push_back({dtype, d, causal, lengths});
        }
      }
    }
  }
  return classes;
}

}  // namespace tileattn::cuda
