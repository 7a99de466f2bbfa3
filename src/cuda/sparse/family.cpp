#include "cuda/sparse/family.hpp"

#include "cuda/common/arguments.hpp"
#include "cuda/common/cost.hpp"
#include "device/shared/sparse_arguments.hpp"

namespace tileattn::cuda::sparse {
namespace {

using device::SparseConfig;

constexpr KernelTemplate kForward{"sparse_forward", "sparse/forward.cuh",
                                  "SparseForward<SparseConfig{$config}, $variant>"};

}  // namespace

const char* SparseFamily::obstacle(const ProblemShape& shape, const runtime::Gpu& /*gpu*/) const {
  return shape.features.sparse ? nullptr : "needs key_indices";
}

// It is bound by its loads, which each tile of heads makes for itself.
double SparseFamily::cost(const ProblemShape& shape, const runtime::Gpu& /*gpu*/) const {
  const auto tiles = shape.batch_axis() * shape.seq_q *
                     device::ceil_div<std::int64_t>(shape.group(), SparseConfig::kHeads);
  return static_cast<double>(tiles) * static_cast<double>(shape.top_k) * memory_time_of_key(shape);
}

void SparseFamily::add_launches(Plan& plan, const runtime::Gpu& gpu) const {
  const ProblemShape& shape = plan.shape;
  const SparseConfig config{shape.element(), shape.d_head()};
  if (config.shared_bytes() > gpu.shared_bytes_per_cta) {
    refuse("the head dim is ", std::max(shape.dim, shape.dim_v), ", but the shared memory of the ",
           gpu.name, " holds tiles only up to 256");
  }
  const int column_tiles = device::ceil_div(static_cast<int>(shape.dim_v), config.value_columns());
  const int group_tiles = device::ceil_div(static_cast<int>(shape.group()), SparseConfig::kHeads);
  const int head_tiles = group_tiles * static_cast<int>(shape.kv_heads);
  const double tiles = static_cast<double>(shape.batch_axis() * shape.seq_q) * head_tiles;
  if (tiles >= 0x1p30) {
    refuse("q has ", tiles, " tiles of a query's heads, but one GPU call takes fewer than 2^30; ",
           "split the batch");
  }

  // The other features cost next to nothing here, so fewer kernels serve all calls.
  device::Variant variant = with_any_window(shape.features);
  if (!shape.ragged()) variant.batching = device::Batching::ranged;
  if (variant.mask != device::Mask::none) variant.mask = device::Mask::per_score;
  variant.sinks = variant.invariant = false;
  const KernelSpec spec{.kind = &kForward,
                        .dtype = shape.dtype,
                        .tiles = {config.d_head},
                        .variant = variant,
                        .threads = 32 * SparseConfig::kWarps,
                        .shared_bytes = config.shared_bytes()};
  plan.launches.push_back({spec, [=](const runtime::Kernel& kernel, const Call& call) {
                             const Problem& problem = call.problem;
                             const device::SparseArguments arguments{
                                 .q = in_bytes(problem.q, problem.q_dtype()),
                                 .k = in_bytes(problem.k, problem.kv_dtype()),
                                 .v = in_bytes(problem.v, problem.kv_dtype()),
                                 .problem = call.arguments,
                                 .column_tiles = device::Divisor(column_tiles),
                                 .group_tiles = device::Divisor(group_tiles),
                                 .head_tiles = device::Divisor(head_tiles),
                                 .rows = device::Divisor(static_cast<int>(problem.seq_q))};
                             kernel.launch(static_cast<std::int64_t>(tiles) * column_tiles,
                                           &arguments, call.stream);
                           }});
}

}  // namespace tileattn::cuda::sparse
