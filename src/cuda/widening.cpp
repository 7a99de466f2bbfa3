#include "cuda/widening.hpp"

#include <span>

#include "cuda/common/arguments.hpp"

namespace tileattn::cuda {
namespace {

using device::WidenArguments;
using std::int64_t;

constexpr KernelTemplate kWiden{"widen", "common/widen.cuh", "Widen<$config, $variant>"};

/// Of the widened tensors.
int64_t batch_axis(const ProblemShape& shape) {
  return shape.features.paged ? shape.batch : shape.batch_axis();
}

double wide_bytes(const ProblemShape& shape) {
  return static_cast<double>(batch_axis(shape)) * static_cast<double>(shape.seq_k) *
         static_cast<double>(shape.kv_heads * (shape.dim + shape.dim_v) * size_of(shape.dtype));
}

/// A cache becomes a contiguous one. The keys lie at `keys_at` in the workspace.
Problem widened(Problem problem, std::size_t keys_at) {
  const bool has_batch_axis = problem.paged() || !problem.packed();
  char* const keys = static_cast<char*>(problem.workspace) + keys_at;
  const int64_t head = problem.dim + problem.dim_v;
  const int64_t row = problem.kv_heads * head;
  problem.k = problem.v = {keys, has_batch_axis ? problem.seq_k * row : 0, row, head};
  problem.v.data = keys + problem.dim * size_of(problem.dtype);
  problem.fp8 = device::Fp8::none;
  if (problem.paged()) problem.cache = {problem.cache.lengths, {}, problem.batch, problem.seq_k};
  return problem;
}

}  // namespace

std::optional<ProblemShape> shape_after_widening(const ProblemShape& shape) {
  constexpr double kFewestRows = 768;  // that read a key, to pay for its copy
  constexpr double kMostBytes = 256 << 20;
  // Keys outside a key_range must not be read.
  if (shape.features.fp8 != device::Fp8::kv || !shape.has_workspace || shape.has_key_range ||
      shape.seq_k == 0)
    return {};
  const auto sequences = static_cast<double>(std::max<int64_t>(shape.batch, 1));
  const double queries = static_cast<double>(shape.seq_q) / (shape.packed() ? sequences : 1);
  const bool is_banded = shape.features.causal && shape.lookback;
  const double readers =
      is_banded ? std::min(queries, static_cast<double>(*shape.lookback)) : queries;
  if (readers * static_cast<double>(shape.group()) < kFewestRows || wide_bytes(shape) > kMostBytes)
    return {};

  ProblemShape wide = shape;
  wide.features.fp8 = device::Fp8::none;
  wide.features.scaled = wide.has_numbered_rows = true;
  wide.has_aligned_pages = shape.features.paged;
  return wide;
}

void widen_first(Plan& plan, const Plan& wide, std::size_t first_launch) {
  const ProblemShape& shape = plan.shape;
  const auto keys_at = device::round_up<std::size_t>(
      std::max(plan.workspace_bytes, kWorkspaceHeaderBytes), kLineBytes);
  plan.workspace_bytes = keys_at + static_cast<std::size_t>(wide_bytes(shape));
  for (Launch& launch : std::span(plan.launches).subspan(first_launch, wide.launches.size())) {
    launch.enqueue = [keys_at, wide_shape = wide.shape, enqueue = launch.enqueue](
                         const runtime::Kernel& kernel, const Call& call) {
      const Problem problem = widened(call.problem, keys_at);
      device::ForwardProblem arguments = call.arguments;
      arguments.pages = forward_arguments(problem, wide_shape).pages;
      enqueue(kernel, {problem, arguments, call.stream, call.counter});
    };
  }

  const auto blocks =
      static_cast<int>(device::ceil_div<int64_t>(shape.seq_k, WidenArguments::kKeys));
  const auto head_chunks = static_cast<int>(shape.key_bytes() / device::kChunkBytes);
  const auto enqueue = [=, grid = blocks * batch_axis(shape)](const runtime::Kernel& kernel,
                                                              const Call& call) {
    const Problem& problem = call.problem;
    const Problem copy = widened(problem, keys_at);
    const auto target = [&](const Rows<const void>& rows) {
      return in_bytes(Rows<void>{const_cast<void*>(rows.data), rows.batch_stride, rows.row_stride,
                                 rows.head_stride},
                      problem.dtype);
    };
    const WidenArguments arguments{
        .k = in_bytes(problem.k, problem.kv_dtype()),
        .v = in_bytes(problem.v, problem.kv_dtype()),
        .wide_k = target(copy.k),
        .wide_v = target(copy.v),
        .problem = call.arguments,
        .sequence_blocks = device::Divisor(blocks),
        .key_chunks = device::Divisor(head_chunks * static_cast<int>(problem.kv_heads)),
        .head_chunks = device::Divisor(head_chunks)};
    kernel.launch(grid, &arguments, call.stream, {.is_dependent = true});
  };
  const device::Variant of_cache =
      with_any_window(device::Variant{.batching = shape.features.batching, .paged = true});
  plan.launches.insert(plan.launches.begin(),
                       {{.kind = &kWiden,
                         .dtype = shape.dtype,
                         .variant = shape.features.paged ? of_cache : device::Variant{},
                         .threads = WidenArguments::kThreads,
                         .needs_l1 = true},
                        enqueue});
}

}  // namespace tileattn::cuda
