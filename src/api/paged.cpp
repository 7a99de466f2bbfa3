#include "api/paged.hpp"

#include "api/paging_entries.hpp"
#include "cpu/backend.hpp"
#include "cuda/attention.hpp"

namespace tileattn {

void attention_paged(const ConstView& q, const ConstView& k_cache, const ConstView& v_cache,
                     const View& out, const Paging& paging, const AttentionOptions& options) {
  const PagedCall call{q, k_cache, v_cache, paging, options};
  Problem problem = check_paged_inputs(call);
  check_outputs(problem, call.inputs(), out);
  require_addressable("q", q);
  require_addressable("out", out);
  check_workspace(problem, call.inputs(), out, checked_paged_workspace_bytes(problem, options));
  run_checked_paged(problem, call);
}

std::size_t paged_workspace_bytes(const ConstView& q, const ConstView& k_cache,
                                  const ConstView& v_cache, const Paging& paging,
                                  const AttentionOptions& options) {
  return checked_paged_workspace_bytes(check_paged_inputs({q, k_cache, v_cache, paging, options}),
                                       options);
}

std::size_t checked_paged_workspace_bytes(const Problem& problem, const AttentionOptions& options) {
  if (problem.empty() || problem.device.kind == Device::Kind::cpu) return 0;
  return cuda::workspace_bytes(problem, options.config);
}

void run_checked_paged(const Problem& problem, const PagedCall& call) {
  const AttentionOptions& options = call.options;
  if (call.paging.check || !on_gpu(call.q)) read_and_check_entries(problem, call.paging, options);
  if (problem.empty()) return;
  if (problem.device.kind == Device::Kind::cpu) {
    cpu::attention(problem);
  } else {
    cuda::attention(problem, options.config, options.stream);
  }
}

}  // namespace tileattn
