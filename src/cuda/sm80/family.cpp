#include "cuda/sm80/family.hpp"

#include <algorithm>

#include "cuda/common/backward.hpp"
#include "cuda/common/block_lists.hpp"
#include "device/shared/ampere_rules.hpp"
#include "util/text.hpp"

namespace tileattn::cuda::sm80 {
namespace {

namespace ampere = device::ampere;
using ampere::Kept;

constexpr KernelTemplate kForward{"ampere_forward", "sm80/forward.cuh",
                                  "AmpereForward<$config, $variant>"};
constexpr KernelTemplate kBackwardKeys{"ampere_backward_keys", "sm80/backward_keys.cuh",
                                       "AmpereBackwardKeys<BackwardConfig{$config}, $variant>"};
constexpr KernelTemplate kBackwardQueries{
    "ampere_backward_queries", "sm80/backward_queries.cuh",
    "AmpereBackwardQueries<BackwardConfig{$config}, $variant>"};

/// Few KV heads run side by side, so that they share the L2, but with enough tiles for the short
/// ones to fill in beside the long ones. Packed sequences lie in no order of length.
device::TileOrder key_order(const ProblemShape& shape, const TileGrid& grid,
                            const runtime::Gpu& gpu) {
  constexpr int kTilesPerSm = 8;
  const int all = grid.batch * grid.heads;
  if (shape.packed()) return grid.order(all);
  if (!shape.features.causal) return grid.order(1);
  const int sections = std::max(all / device::ceil_div(kTilesPerSm * gpu.sm_count, grid.blocks), 1);
  return grid.order(device::ceil_div(all, sections));
}

Launch backward_launch(Kept kept, const device::BackwardConfig& config, const ProblemShape& shape,
                       const BackwardWorkspace& workspace, const runtime::Gpu& gpu) {
  const bool by_keys = kept == Kept::keys;
  device::Variant variant = shape.checked_variant();
  variant.listed = shape.wants_lists();
  variant.long_rows = !by_keys && shape.has_long_rows();
  const TileGrid grid =
      by_keys ? key_grid(shape, config.B_c, workspace.splits.count) : query_grid(shape, config.B_r);
  const device::TileOrder order = (by_keys ? key_order : query_order)(shape, grid, gpu);
  return {backward_kernel(by_keys ? kBackwardKeys : kBackwardQueries, config, variant,
                          32 * config.warps,
                          ampere::BackwardLayout(config, variant, kept).shared_bytes),
          [=](const runtime::Kernel& kernel, const Call& call) {
            const ampere::BackwardArguments arguments{workspace.arguments(call), order};
            kernel.launch(grid.tiles(), &arguments, call.stream);
          }};
}

void add_backward_launches(Plan& plan, const runtime::Gpu& gpu) {
  const ProblemShape& shape = plan.shape;
  const BackwardWorkspace workspace(shape, gpu);
  const device::BackwardConfig of_keys = backward_config(shape, Kept::keys, gpu);
  const device::BackwardConfig of_queries = backward_config(shape, Kept::queries, gpu);
  plan.launches = {backward_launch(Kept::keys, of_keys, shape, workspace, gpu),
                   backward_launch(Kept::queries, of_queries, shape, workspace, gpu)};
  workspace.complete(plan);
  if (!shape.wants_lists()) return;
  const auto add_lists = [&](const device::BackwardConfig& config, bool keeps_keys) {
    add_block_lists(
        plan,
        {.B_r = config.B_r, .B_c = config.B_c, .keeps_keys = keeps_keys, .reads_bitmaps = false});
  };
  add_lists(of_keys, true);
  add_lists(of_queries, false);
}

}  // namespace

// It widens e4m3 queries.
ProblemClass AmpereFamily::class_for(const ProblemShape& shape) const {
  ProblemClass kind = class_of(shape);
  kind.dtype = shape.dtype;
  return kind;
}

void AmpereFamily::add_launches(Plan& plan, const runtime::Gpu& gpu) const {
  if (!plan.config) return add_backward_launches(plan, gpu);
  const ProblemShape& shape = plan.shape;
  const Footprint block = footprint(*plan.config, shape.features);
  const TileGrid grid = query_grid(shape, block.B_r);
  const device::TileOrder order = query_order(shape, grid, gpu);
  // Segments cost a GPU that is full several percent. Elsewhere they stand in for KV splits.
  device::Variant variant = shape.checked_variant();
  variant.listed = shape.wants_lists();
  variant.long_rows =
      shape.has_long_rows() && !variant.invariant && grid.tiles() < 2 * gpu.sm_count;
  const KernelSpec spec = forward_kernel(kForward, *plan.config, variant);
  plan.launches = {{spec, [=](const runtime::Kernel& kernel, const Call& call) {
                      const Problem& problem = call.problem;
                      const device::AmpereForwardArguments arguments{
                          .q = in_bytes(problem.q, problem.q_dtype()),
                          .k = in_bytes(problem.k, problem.kv_dtype()),
                          .v = in_bytes(problem.v, problem.kv_dtype()),
                          .problem = call.arguments,
                          .order = order};
                      kernel.launch(grid.tiles() * block.blocks_per_tile, &arguments, call.stream);
                    }}};
  if (variant.listed)
    add_block_lists(plan, {block.B_r, block.B_c, block.B_r / (block.threads / 32)});
}

std::string AmpereFamily::broken_rule(const Config& config, const runtime::Gpu& gpu) const {
  const char* rule = ampere::broken_rule(*config.get_if<AmpereConfig>(), gpu.shared_bytes_per_cta);
  if (rule == nullptr) return {};
  return concat(rule, ", but at d_head ", config.d_head(), " they take ",
                footprint(config, {}).shared_bytes / 1024, " KiB, and it gives a block ",
                gpu.shared_bytes_per_cta / 1024, " KiB");
}

Footprint AmpereFamily::footprint(const Config& config, device::Variant /*variant*/) const {
  const AmpereConfig& fields = *config.get_if<AmpereConfig>();
  return {fields.B_r, fields.B_c, ampere::threads(fields), ampere::shared_bytes(fields),
          ampere::blocks_per_tile(fields)};
}

}  // namespace tileattn::cuda::sm80
