#include "cuda/offline/inspection.hpp"

#include "core/describe.hpp"
#include "core/shape.hpp"
#include "cuda/configs/families.hpp"
#include "cuda/configs/selection.hpp"
#include "runtime/cubin_cache.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {

Inspection inspect(const Config& config, const Shape& shape, const runtime::Gpu& gpu) {
  const Problem problem = problem_of(shape);
  if (const ProblemClass needs = class_of(problem); !fits(config, needs)) {
    refuse("config ", config.str(), " does not fit the shape, which needs dtype ", needs.dtype,
           " and d_head ", needs.d_head);
  }
  if (config.family() == Family::hopper && best_family_for(gpu) != Family::hopper) {
    refuse("config ", config.str(), " does not compile for the ", gpu.name, ": ",
           broken_rule_on(gpu, config));
  }
  Inspection found;
  found.cost = cost_of(problem, config, gpu);
  found.source = source_for(problem, config);
  found.cubin = runtime::cached_cubin(found.source, runtime::architecture_of(gpu.capability));
  found.resources = runtime::resources_of(found.cubin);
  found.occupancy =
      occupancy_of(found.cost.threads, found.resources.registers,
                   found.cost.shared_bytes + found.resources.static_shared_bytes, gpu);
  return found;
}

}  // namespace tileattn::cuda
