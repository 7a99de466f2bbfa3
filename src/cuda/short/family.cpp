#include "cuda/short/family.hpp"

#include <algorithm>
#include <cstdint>

#include "cuda/common/arguments.hpp"
#include "device/shared/short_arguments.hpp"

namespace tileattn::cuda::short_sequences {
namespace {

using device::ShortConfig;

// These two are estimates, and have not been measured.
constexpr double kStepsPerTile = 4.5;  // a warp's steps that take as long as a tiled kernel's tile
constexpr double kWarpsToHideLoads = 8;  // on an SM

constexpr KernelTemplate kForward{"short_forward", "short/forward.cuh",
                                  "ShortForward<ShortConfig{$config}, $variant>"};

ShortConfig config_for(const ProblemShape& shape) {
  return {.element = shape.element(),
          .d_head = shape.d_head(),
          .keys = device::round_up(static_cast<int>(shape.seq_k), ShortConfig::kStep)};
}

device::Variant variant_for(const ProblemShape& shape) {
  device::Variant variant = shape.variant();
  // These cost next to nothing here, so fewer kernels serve all calls.
  variant.causal = variant.narrow = true;
  return variant;
}

}  // namespace

const char* ShortFamily::obstacle(const ProblemShape& shape, const runtime::Gpu& /*gpu*/) const {
  static_assert(ShortConfig::kMostKeys == 64 && ShortConfig::kLargestHeadDim == 128);
  if (shape.is_backward) return "has no backward pass";
  if (shape.packed() || shape.features.paged) return "takes no packed batch and no KV cache";
  if (shape.batch_invariant) return "leaves batch invariance to the other families";
  if (shape.empty() || shape.seq_k == 0) return "needs a query and a key";
  if (shape.seq_k > ShortConfig::kMostKeys || shape.d_head() > ShortConfig::kLargestHeadDim) {
    return "takes up to 64 keys, and head dims up to 128";
  }
  return shape.batch < (std::int64_t{1} << 30) / shape.heads ? nullptr : "counts in 32 bits";
}

// A tiled family's cost counts the keys that exist, although it pays for a whole tile. So this is
// the same count, times the fraction of that tile's time that a warp's steps take.
double ShortFamily::cost(const ProblemShape& shape, const runtime::Gpu& gpu) const {
  const ShortConfig config = config_for(shape);
  const auto steps = device::ceil_div<std::int64_t>(shape.seq_q, ShortConfig::kStep);
  const int warps = config.warps() * config.blocks_in(gpu.shared_bytes_per_sm);
  return static_cast<double>(shape.seq_k * steps) / kStepsPerTile *
         std::max(kWarpsToHideLoads / warps, 1.0);
}

void ShortFamily::add_launches(Plan& plan, const runtime::Gpu& /*gpu*/) const {
  const ProblemShape& shape = plan.shape;
  const ShortConfig config = config_for(shape);
  const device::Divisor heads(static_cast<int>(shape.heads));
  const auto warps = static_cast<int>(shape.batch * shape.heads);
  const KernelSpec forward{.kind = &kForward,
                           .dtype = shape.dtype,
                           .tiles = {config.d_head, config.keys},
                           .variant = variant_for(shape),
                           .threads = 32 * config.warps(),
                           .shared_bytes = config.shared_bytes()};
  plan.launches = {
      {forward, [=](const runtime::Kernel& kernel, const Call& call) {
         const Problem& problem = call.problem;
         const device::ShortForwardArguments arguments{.q = in_bytes(problem.q, problem.dtype),
                                                       .k = in_bytes(problem.k, problem.dtype),
                                                       .v = in_bytes(problem.v, problem.dtype),
                                                       .problem = call.arguments,
                                                       .heads = heads,
                                                       .warps = warps};
         kernel.launch(device::ceil_div(warps, config.warps()), &arguments, call.stream);
       }}};
}

}  // namespace tileattn::cuda::short_sequences
