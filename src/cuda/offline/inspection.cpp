#include "cuda/offline/inspection.hpp"

#include "core/describe.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "cuda/configs/families.hpp"
#include "cuda/configs/selection.hpp"
#include "runtime/cubin_cache.hpp"

namespace tileattn::cuda {

Inspection inspect(const Config& config, const Shape& shape, const runtime::Card& card) {
  const Problem problem = problem_of(shape);
  if (const ProblemClass needs = class_of(problem); !fits(config, needs)) {
    refuse("config ", config.str(), " does not fit the shape, which needs dtype ", needs.dtype,
           " and d_head ", needs.d_head);
  }
  if (config.family() == Family::hopper && best_family_for(card) != Family::hopper) {
    refuse("config ", config.str(), " does not compile for the ", card.name, ": ",
           broken_rule_on(card, config));
  }
  Inspection found;
  found.cost = cost_of(problem, config, card);
  found.source = source_for(problem, config);
  found.cubin = runtime::cached_cubin(found.source, runtime::architecture_of(card.capability));
  found.resources = runtime::resources_of(found.cubin);
  found.occupancy =
      occupancy_of(found.cost.threads, found.resources.registers,
                   found.cost.shared_bytes + found.resources.static_shared_bytes, card);
  return found;
}

}  // namespace tileattn::cuda
