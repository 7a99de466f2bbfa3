#include "cuda/short/family.hpp"

#include <algorithm>
#include <cstdint>

#include "cuda/common/arguments.hpp"
#include "cuda/common/cost.hpp"
#include "device/shared/short_arguments.hpp"

namespace tileattn::cuda::short_sequences {
namespace {

using device::ShortConfig;

constexpr KernelTemplate kForward{"short_forward", "short/forward.cuh",
                                  "ShortForward<ShortConfig{$config}, $variant>"};

/// A warp takes some steps of one head: as few as fill the GPU.
struct ForwardSchedule {
  static constexpr int kMostSteps = 16;

  ForwardSchedule(const ProblemShape& shape, const runtime::Gpu& gpu) {
    const ShortConfig config = config_for(shape);
    const std::int64_t heads = shape.batch * shape.heads;
    const auto of_head = device::ceil_div<std::int64_t>(shape.seq_q, ShortConfig::kStep);
    resident =
        gpu.sm_count * config.warps() * std::max(config.blocks_in(gpu.shared_bytes_per_sm), 1);
    parts = static_cast<int>(
        std::clamp(resident / heads, device::ceil_div<std::int64_t>(of_head, kMostSteps), of_head));
    steps = static_cast<int>(device::ceil_div<std::int64_t>(of_head, parts));
    parts = static_cast<int>(device::ceil_div<std::int64_t>(of_head, steps));
    warps = static_cast<int>(heads * parts);
  }

  int resident;  ///< warps
  int parts;     ///< of a head
  int steps;
  int warps;
};

}  // namespace

ShortConfig config_for(const ProblemShape& shape) {
  return {.element = shape.element(),
          .d_head = shape.d_head(),
          .keys = device::round_up(static_cast<int>(shape.seq_k), ShortConfig::kStep)};
}

device::Variant variant_for(const ProblemShape& shape) {
  device::Variant variant = shape.variant();
  // These cost next to nothing here, so fewer kernels serve all calls.
  variant.causal = variant.narrow = true;
  variant.invariant = false;
  return variant;
}

const char* ShortFamily::obstacle(const ProblemShape& shape, const runtime::Gpu& gpu) const {
  static_assert(ShortConfig::kMostKeys == 64 && ShortConfig::kLargestHeadDim == 128);
  if (shape.packed() || shape.features.paged) return "takes no packed batch and no KV cache";
  if (shape.has_fp8_keys() || shape.features.sparse) return "takes no e4m3 and no key_indices";
  if (shape.programs) return "takes no mask or score function";
  // Its one block gives the bits of any other family's first.
  if (shape.is_typical ||
      (shape.features.invariant && (shape.is_backward || shape.features.hides_keys())))
    return "leaves this to the tiled families";
  if (shape.empty() || shape.seq_k == 0) return "needs a query and a key";
  if (shape.seq_k > ShortConfig::kMostKeys || shape.d_head() > ShortConfig::kLargestHeadDim) {
    return "takes up to 64 keys, and head dims up to 128";
  }
  const auto parts = device::ceil_div<std::int64_t>(
      shape.seq_q, std::int64_t{ForwardSchedule::kMostSteps} * ShortConfig::kStep);
  if (shape.batch >= (std::int64_t{1} << 30) / shape.heads / parts) return "counts in 32 bits";
  return shape.is_backward ? backward_obstacle(shape, gpu) : nullptr;
}

double ShortFamily::cost(const ProblemShape& shape, const runtime::Gpu& gpu) const {
  if (shape.is_backward) return backward_time(shape, gpu);
  constexpr double kLaunch = 1.5;
  constexpr double kFirstLoads = 0.8;
  constexpr double kStep = 0.6;           // of a warp that has its SM to itself,
  constexpr double kStepPerEntry = 1e-4;  // and more for each entry of its tile of K
  const ShortConfig config = config_for(shape);
  const ForwardSchedule schedule(shape, gpu);
  const double of_warp =
      kFirstLoads + schedule.steps * (kStep + kStepPerEntry * config.keys * config.d_head);
  const double rounds = std::max(static_cast<double>(schedule.warps) / schedule.resident, 1.0);
  return overlapped(kLaunch + rounds * of_warp, memory_time(shape));
}

void ShortFamily::add_launches(Plan& plan, const runtime::Gpu& gpu) const {
  const ProblemShape& shape = plan.shape;
  if (shape.is_backward) return add_backward_launches(plan, gpu);
  const ShortConfig config = config_for(shape);
  const ForwardSchedule schedule(shape, gpu);
  const device::Divisor heads(static_cast<int>(shape.heads));
  const device::Divisor parts(schedule.parts);
  const int warps = schedule.warps;
  const KernelSpec forward{.kind = &kForward,
                           .dtype = shape.dtype,
                           .tiles = {config.d_head, config.keys},
                           .variant = variant_for(shape),
                           .threads = 32 * config.warps(),
                           .shared_bytes = config.shared_bytes()};
  plan.launches = {{forward, [=](const runtime::Kernel& kernel, const Call& call) {
                      const Problem& problem = call.problem;
                      const device::ShortForwardArguments arguments{
                          .q = in_bytes(problem.q, problem.dtype),
                          .k = in_bytes(problem.k, problem.dtype),
                          .v = in_bytes(problem.v, problem.dtype),
                          .problem = call.arguments,
                          .heads = heads,
                          .parts = parts,
                          .part_queries = schedule.steps * ShortConfig::kStep,
                          .warps = warps};
                      kernel.launch(device::ceil_div(warps, config.warps()), &arguments,
                                    call.stream, {.is_dependent = true});
                    }}};
}

}  // namespace tileattn::cuda::short_sequences
