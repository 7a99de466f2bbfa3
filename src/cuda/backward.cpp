#include "cuda/backward.hpp"

#include "cuda/backward_arguments.hpp"
#include "runtime/card.hpp"

namespace tileattn::cuda {

std::size_t backward_workspace_bytes(const BackwardProblem& problem,
                                     const KernelChoice& /*choice*/) {
  return problem.empty() ? 0 : stats_records(problem) * sizeof(device::RowStats);
}

void backward(const BackwardProblem& problem, const KernelChoice& /*choice*/, void* stream) {
  if (problem.empty()) return;
  const runtime::Card& card = runtime::card(problem.device.index);
  const auto on_device = backward_problem(problem, static_cast<std::byte*>(problem.workspace));
  prepare_backward(problem, on_device, nullptr, card, stream);
}

}  // namespace tileattn::cuda
