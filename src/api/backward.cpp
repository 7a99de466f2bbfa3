#include <algorithm>
#include <vector>

#include "api/attention.hpp"
#include "core/describe.hpp"
#include "core/saved_layout.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"

namespace tileattn {
namespace {

/// For a caller who kept no `saved`, the forward pass runs again in memory of this layout. Its
/// output is not used, so the backward's own workspace may then take that place.
struct Recomputation {
  explicit Recomputation(const Problem& problem)
      : out_at(device::round_up<std::size_t>(SavedLayout(problem).bytes(), device::kChunkBytes)),
        bytes(out_at + SavedLayout(problem).rows * problem.dim_v * size_of(problem.dtype)) {}

  std::size_t out_at;
  std::size_t bytes;
};

bool needs_recomputation(const Problem& problem) { return !problem.saves && !problem.empty(); }

void recompute_saved(BackwardProblem& problem, std::byte* memory, const AttentionOptions& options) {
  adopt_saved(problem, memory);
  problem.workspace = memory + Recomputation(problem).out_at;

  Problem forward = static_cast<const Problem&>(problem);
  const std::int64_t row = problem.heads * problem.dim_v;
  forward.out = {problem.workspace, problem.packed() ? 0 : problem.seq_q * row, row, problem.dim_v};
  forward.lse = {};
  forward.workspace = nullptr;
  run_checked(forward, options);
}

}  // namespace

std::size_t saved_bytes(const ConstView& q, const ConstView& v) {
  const int rank = q.shape.rank() == 3 ? 3 : 4;
  check_view("q", q, rank, "(batch, seq_q, heads, dim), or packed without the first");
  check_view("v", v, rank, "those of q");
  std::int64_t rows = 1;
  for (int axis = 0; axis < rank - 1; ++axis) rows *= q.shape[axis];
  return SavedLayout(q.dtype, v.shape[rank - 1], rows).bytes();
}

void attention_backward(const BackwardTensors& tensors, const AttentionOptions& options) {
  check_and_run({tensors, options});
}

void attention_varlen_backward(const BackwardTensors& tensors, const Packing& packing,
                               const AttentionOptions& options) {
  check_and_run({tensors, options, &packing});
}

std::size_t backward_workspace_bytes(const BackwardTensors& tensors,
                                     const AttentionOptions& options) {
  return workspace_bytes(check_backward({tensors, options}), options);
}

std::size_t backward_workspace_bytes(const BackwardTensors& tensors, const Packing& packing,
                                     const AttentionOptions& options) {
  return workspace_bytes(check_backward({tensors, options, &packing}), options);
}

void check_and_run(const BackwardCall& call) {
  BackwardProblem problem = check_backward(call);
  check_backward_workspace(problem, call, workspace_bytes(problem, call.options));
  run_checked(problem, call.options);
}

std::size_t workspace_bytes(const BackwardProblem& problem, const AttentionOptions& options) {
  if (problem.device.kind == Device::Kind::cpu) return 0;
  const std::size_t bytes = cuda::workspace_bytes(problem, options.config);
  if (!needs_recomputation(problem)) return bytes;
  const Recomputation layout(problem);
  return std::max(layout.bytes, layout.out_at + bytes);
}

void run_checked(BackwardProblem problem, const AttentionOptions& options) {
  const bool is_on_cpu = problem.device.kind == Device::Kind::cpu;
  std::vector<std::byte> own_memory;
  if (needs_recomputation(problem)) {
    if (is_on_cpu) own_memory.resize(Recomputation(problem).bytes);
    recompute_saved(problem,
                    is_on_cpu ? own_memory.data() : static_cast<std::byte*>(problem.workspace),
                    options);
  }
  if (is_on_cpu) {
    cpu::backward(problem);
  } else {
    cuda::backward(problem, options.config, options.stream);
  }
}

}  // namespace tileattn
