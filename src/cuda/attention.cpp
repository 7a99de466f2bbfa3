#include "cuda/attention.hpp"

#include "cuda/families.hpp"
#include "cuda/hopper_maps.hpp"
#include "cuda/selection.hpp"
#include "runtime/card.hpp"

namespace tileattn::cuda {

void attention(const Problem& problem, const KernelChoice& choice, void* stream) {
  const runtime::Card& card = runtime::card(problem.device.index);
  const ProblemClass kind = class_of(problem);
  Selection selection = select(kind, card, choice);
  if (selection.config.family() == Family::hopper && !suits_hopper(problem) &&
      !named_family(choice)) {
    selection = tuned_or_default(kind, card, Family::ampere);
  }
  launch_forward(problem, config_for(problem, selection), card, stream);
}

}  // namespace tileattn::cuda
