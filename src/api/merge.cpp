#include "tileattn/merge.hpp"

#include "core/validate/merge.hpp"
#include "cpu/backend.hpp"
#include "cuda/merge.hpp"

namespace tileattn {

std::size_t merge_workspace_bytes(std::span<const ConstView> outs,
                                  std::span<const ConstView> lses) {
  return check_merge_parts(outs, lses).workspace_bytes();
}

void merge(std::span<const ConstView> outs, std::span<const ConstView> lses, const View& out,
           const View& lse, const MergeOptions& options) {
  const MergeProblem problem = check_merge(outs, lses, out, lse, options.workspace);
  if (problem.rows() == 0) return;
  if (problem.device.kind == Device::Kind::cpu) {
    cpu::merge(problem);
  } else {
    cuda::merge(problem, options.stream);
  }
}

}  // namespace tileattn
