#include "cuda/tools/inspection.hpp"

#include "core/validate/attention.hpp"
#include "cuda/common/arguments.hpp"
#include "cuda/families.hpp"
#include "cuda/plan.hpp"
#include "runtime/cubin_cache.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

using std::int64_t;

/// A tile of queries visits the key tiles up to the last one that its last query sees.
int64_t steps_per_head(const ProblemShape& shape, const Footprint& block) {
  int64_t steps = 0;
  for (int64_t first = 0; first < shape.seq_q; first += block.B_r) {
    const int64_t later_queries = std::max<int64_t>(shape.seq_q - first - block.B_r, 0);
    const int64_t keys = shape.seq_k - (shape.features.causal ? later_queries : 0);
    steps += device::ceil_div<int64_t>(std::max<int64_t>(keys, 0), block.B_c);
  }
  return steps;
}

constexpr int kWarpSize = 32;

// A warp takes all its registers from one of the SM's four partitions.
constexpr int kPartitions = 4;
constexpr int kRegistersPerPartition = 16384;
constexpr int kRegisterGranule = 256;

constexpr int kReservedSharedBytes = 1024;
constexpr int kSharedGranule = 128;

struct SmLimits {
  int warps;
  int blocks;
};

SmLimits limits_of(int capability) {
  switch (capability) {
    case 80:
    case 90:
    case 100:
    case 103:
      return {.warps = 64, .blocks = 32};
    case 86:
    case 87:
      return {.warps = 48, .blocks = 16};
    default:
      return {.warps = 48, .blocks = 24};
  }
}

}  // namespace

Occupancy occupancy_of(int threads, int registers_per_thread, int shared_bytes,
                       const runtime::Gpu& gpu) {
  const SmLimits limits = limits_of(gpu.capability);
  const int warps = device::ceil_div(threads, kWarpSize);
  const int registers_per_warp =
      device::round_up(registers_per_thread * kWarpSize, kRegisterGranule);
  const int shared_per_cta = device::round_up(shared_bytes + kReservedSharedBytes, kSharedGranule);
  return {.by_registers = kRegistersPerPartition / registers_per_warp * kPartitions / warps,
          .by_shared_memory = gpu.shared_bytes_per_sm / shared_per_cta,
          .by_threads = limits.warps / warps,
          .by_blocks = limits.blocks};
}

Cost cost_of(const ProblemShape& shape, const Config& config, const runtime::Gpu& gpu) {
  const Footprint block = family_named(config.family()).footprint(config, {});
  const int64_t tiles = query_grid(shape, block.B_r).tiles();
  // Each block of a split tile works out all the scores, for its own columns of the output.
  const int splits = block.blocks_per_tile;
  const int columns = std::min(config.d_head(), device::kLargestValueDim);
  const double steps = static_cast<double>(shape.batch * shape.heads) *
                       static_cast<double>(steps_per_head(shape, block));
  // A row of Q comes with one of O, and a row of K with one of V.
  const double rows = static_cast<double>(tiles) * block.B_r + steps * block.B_c;
  const auto row_bytes =
      static_cast<double>((splits * shape.dim + shape.dim_v) * size_of(config.dtype()));
  return {.threads = block.threads,
          .shared_bytes = block.shared_bytes,
          .ctas = block.is_persistent ? std::min<int64_t>(tiles, gpu.sm_count) : tiles * splits,
          .steps = steps,
          .gemm_flops = steps * 2 * block.B_r * block.B_c * (splits * config.d_head() + columns),
          .softmax_flops = steps * block.B_r * (splits * (4 * block.B_c + 4) + columns),
          .bytes_moved = rows * row_bytes};
}

Inspection inspect(const Config& config, const Shape& sizes, const runtime::Gpu& gpu) {
  const ProblemShape shape = shape_of(problem_of(sizes));
  if (const ProblemClass needs = family_named(config.family()).class_for(shape);
      !needs.fits(config)) {
    refuse("config ", config.str(), " does not fit the shape, which needs dtype ", needs.dtype,
           " and d_head ", needs.d_head);
  }
  Inspection found;
  found.source = make_plan(shape, gpu, {config}).launches.front().kernel.source();
  found.cost = cost_of(shape, config, gpu);
  found.cubin = runtime::cached_cubin(found.source, runtime::architecture_of(gpu.capability));
  found.resources = runtime::resources_of(found.cubin);
  found.occupancy =
      occupancy_of(found.cost.threads, found.resources.registers,
                   found.cost.shared_bytes + found.resources.static_shared_bytes, gpu);
  return found;
}

}  // namespace tileattn::cuda
