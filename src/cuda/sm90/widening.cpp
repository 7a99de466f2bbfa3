// The Hopper forward kernel takes half as long again on e4m3 keys that it widens itself, since each
// tile repeats that. So a kernel before it widens those of long requests into the workspace.
#include "cuda/common/arguments.hpp"
#include "cuda/sm90/family.hpp"

namespace tileattn::cuda::sm90 {
namespace {

using device::WidenArguments;
using std::int64_t;

constexpr KernelTemplate kWiden{"widen", "sm90/widen.cuh", "Widen<$config, $variant>"};

}  // namespace

WidePool add_widening(Plan& plan, const runtime::Gpu& gpu) {
  const ProblemShape& shape = plan.shape;
  const int64_t rows = shape.widened_keys();
  if (rows == 0) return {};
  WidePool pool{.ranges_at = plan.take_workspace(shape.batch * int64_t{sizeof(device::WideRange)}),
                .rows = static_cast<int>(rows)};
  const int64_t head_bytes = (shape.dim + shape.dim_v) * size_of(shape.dtype);
  pool.keys_at = plan.take_workspace(rows * shape.kv_heads * head_bytes);

  const int block_keys = plan.config->get_if<HopperConfig>()->B_c;
  const auto head_chunks = static_cast<int>(shape.key_bytes() / device::kChunkBytes);
  const WidenArguments sizes{
      .rows = pool.rows / block_keys * block_keys,
      .fewest_queries = std::max(shape.fewest_widening_queries(), shape.max_decode_queries + 1),
      .blocks = static_cast<int>(std::min<int64_t>(
          rows / WidenArguments::kKeys, int64_t{gpu.sm_count} * WidenArguments::kBlocksPerSm)),
      .block_keys = device::Divisor(block_keys),
      .key_chunks = device::Divisor(head_chunks * static_cast<int>(shape.kv_heads)),
      .head_chunks = device::Divisor(head_chunks)};
  const auto enqueue = [=](const runtime::Kernel& kernel, const Call& call) {
    const Problem& problem = call.problem;
    WidenArguments arguments = sizes;
    arguments.k = in_bytes(problem.k, problem.kv_dtype());
    arguments.v = in_bytes(problem.v, problem.kv_dtype());
    arguments.ranges = call.workspace() + pool.ranges_at;
    arguments.pool = call.workspace() + pool.keys_at;
    arguments.problem = call.arguments;
    kernel.launch(arguments.blocks, &arguments, call.stream, {.is_dependent = true});
  };
  const device::Variant variant = with_any_window(device::Variant{
      .batching = shape.packed() ? device::Batching::packed : device::Batching::ranged,
      .paged = shape.features.paged,
      .left_padded = shape.features.left_padded});
  plan.launches.push_back({{.kind = &kWiden,
                            .dtype = shape.dtype,
                            .variant = variant,
                            .threads = WidenArguments::kThreads,
                            .needs_l1 = true},
                           enqueue});
  return pool;
}

}  // namespace tileattn::cuda::sm90
