#include "api/backward.hpp"

#include "cpu/backward.hpp"
#include "cuda/backward/backward.hpp"

namespace tileattn {

void attention_backward(const BackwardTensors& tensors, const AttentionOptions& options) {
  check_and_run_backward({tensors, options});
}

void attention_varlen_backward(const BackwardTensors& tensors, const Packing& packing,
                               const AttentionOptions& options) {
  check_and_run_backward({tensors, options, &packing});
}

std::size_t backward_workspace_bytes(const BackwardTensors& tensors,
                                     const AttentionOptions& options) {
  return checked_workspace_bytes(check_backward({tensors, options}), options);
}

std::size_t backward_workspace_bytes(const BackwardTensors& tensors, const Packing& packing,
                                     const AttentionOptions& options) {
  return checked_workspace_bytes(check_backward({tensors, options, &packing}), options);
}

void check_and_run_backward(const BackwardCall& call) {
  BackwardProblem problem = check_backward(call);
  check_backward_workspace(problem, call, checked_workspace_bytes(problem, call.options));
  run_checked_backward(problem, call.options);
}

std::size_t checked_workspace_bytes(const BackwardProblem& problem,
                                    const AttentionOptions& options) {
  if (problem.device.kind == Device::Kind::cpu) return 0;
  return cuda::backward_workspace_bytes(problem, options.config);
}

void run_checked_backward(const BackwardProblem& problem, const AttentionOptions& options) {
  if (problem.device.kind == Device::Kind::cpu) {
    cpu::backward(problem);
  } else {
    cuda::backward(problem, options.config, options.stream);
  }
}

}  // namespace tileattn
