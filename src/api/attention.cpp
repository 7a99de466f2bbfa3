#include "api/attention.hpp"

#include "core/validate/attention.hpp"
#include "cpu/backend.hpp"
#include "cuda/attention.hpp"

namespace tileattn {

void attention(const ConstView& q, const ConstView& k, const ConstView& v, const View& out,
               const AttentionOptions& options) {
  check_and_run({q, k, v, options}, out);
}

void attention_varlen(const ConstView& q, const ConstView& k, const ConstView& v, const View& out,
                      const Packing& packing, const AttentionOptions& options) {
  check_and_run({q, k, v, options, &packing}, out);
}

std::size_t attention_workspace_bytes(const ConstView& q, const ConstView& k, const ConstView& v,
                                      const AttentionOptions& options) {
  return checked_attention_workspace_bytes(check_inputs({q, k, v, options}), options);
}

std::size_t attention_workspace_bytes(const ConstView& q, const ConstView& k, const ConstView& v,
                                      const Packing& packing, const AttentionOptions& options) {
  return checked_attention_workspace_bytes(check_inputs({q, k, v, options, &packing}), options);
}

std::size_t checked_attention_workspace_bytes(const Problem& problem,
                                              const AttentionOptions& options,
                                              std::optional<void*> stream) {
  if (problem.empty() || problem.device.kind == Device::Kind::cpu) return 0;
  return cuda::workspace_bytes(problem, options.config, stream);
}

void check_and_run(const Inputs& inputs, const View& out) {
  Problem problem = check_inputs(inputs);
  check_outputs(problem, inputs, out);
  if (problem.empty()) return;
  require_addressable("q", inputs.q);
  require_addressable("k", inputs.k);
  require_addressable("v", inputs.v);
  require_addressable("out", out);
  check_workspace(problem, inputs, out, checked_attention_workspace_bytes(problem, inputs.options));
  run_checked(problem, inputs.options);
}

void run_checked(const Problem& problem, const AttentionOptions& options) {
  if (problem.empty()) return;
  if (problem.device.kind == Device::Kind::cpu) {
    cpu::attention(problem);
  } else {
    cuda::attention(problem, options.config, options.stream);
  }
}

}  // namespace tileattn
