#pragma once

#include <compare>
#include <vector>

#include "core/problem.hpp"
#include "device/shared/element.hpp"

namespace tileattn::cuda {

/// By the shortest of seq_q, seq_k and the window: up to 64, up to 1,024, above.
enum class LengthClass { brief, medium, lengthy };

/// All that the choice of a config may depend on, so that a new shape rarely compiles anything.
struct ProblemClass {
  DType dtype = DType::fp16;
  int d_head = 0;
  bool causal = false;
  LengthClass lengths = LengthClass::brief;

  friend auto operator<=>(const ProblemClass&, const ProblemClass&) = default;
};

device::Element element_of(const Problem& problem);

/// The width of the tiles of q and k.
int d_head_of(const Problem& problem);

/// Whether late queries see many more keys than early ones: causal, and with no narrow window.
bool is_triangular(const Problem& problem);

ProblemClass class_of(const Problem& problem);

std::vector<ProblemClass> all_problem_classes();

}  // namespace tileattn::cuda
