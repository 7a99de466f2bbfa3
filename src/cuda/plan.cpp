#include "cuda/plan.hpp"

#include <array>
#include <atomic>

#include "core/config/fields.hpp"
#include "cuda/common/arguments.hpp"
#include "cuda/common/backward.hpp"
#include "cuda/common/block_lists.hpp"
#include "cuda/families.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

constexpr KernelTemplate kCountSequences{"count_sequences", "common/count_sequences.cuh",
                                         "CountSequences"};
constexpr KernelTemplate kSpoilBadRequests{"spoil_bad_requests", "common/spoil_bad_requests.cuh",
                                           "SpoilBadRequests<$variant>"};

bool takes(const KernelFamily& family, const ProblemShape& shape, const runtime::Gpu& gpu) {
  return family.obstacle(shape, gpu) == nullptr && family.reads_inputs(shape);
}

struct Candidate {
  const KernelFamily* family = nullptr;
  double cost = 0;
};

/// Among the tiled families or among the others; the first of equals.
Candidate cheapest(bool tiled, const ProblemShape& shape, const runtime::Gpu& gpu) {
  Candidate best;
  for (const KernelFamily* family : families()) {
    if ((dynamic_cast<const TiledFamily*>(family) != nullptr) != tiled) continue;
    if (!takes(*family, shape, gpu)) continue;
    const double cost = family->cost(shape, gpu);
    if (best.family == nullptr || cost < best.cost) best = {family, cost};
  }
  return best;
}

/// There always is one, because the Ampere family takes every problem.
const TiledFamily& cheapest_tiled(const ProblemShape& shape, const runtime::Gpu& gpu) {
  return dynamic_cast<const TiledFamily&>(*cheapest(true, shape, gpu).family);
}

/// A family that is not tiled, if it is to run.
const KernelFamily* special_family(const ProblemShape& shape, const runtime::Gpu& gpu,
                                   const KernelChoice& choice) {
  const auto [family, cost] = cheapest(false, shape, gpu);
  if (family == nullptr) return nullptr;
  if (shape.features.sparse) {  // only the Hopper family's kernel for wide heads is faster
    const bool may_be_hopper = Preferences{choice}.family() != Family::ampere;
    return may_be_hopper && takes(family_named(Family::hopper), shape, gpu) ? nullptr : family;
  }
  const bool takes_some = family->takes_only_up_to(shape) > 0;
  if (!std::holds_alternative<std::monostate>(choice))
    return takes_some || family->overrides_choice(shape) ? family : nullptr;
  ProblemShape contiguous = shape;  // the layout must not change the workspace
  contiguous.has_tma_strides = contiguous.has_numbered_rows = true;
  const auto [tiled, tiled_cost] = cheapest(true, contiguous, gpu);
  if (!takes_some) return cost < tiled_cost ? family : nullptr;
  const bool is_needed = family->gains_beside(tiled_cost, shape) || !takes(*tiled, shape, gpu) ||
                         !dynamic_cast<const TiledFamily&>(*tiled).suits_decodes(contiguous, gpu);
  return is_needed ? family : nullptr;
}

/// Null if none is named, or if it has to give way.
const TiledFamily* named_family(const ProblemShape& shape, const runtime::Gpu& gpu,
                                std::optional<Family> name) {
  if (!name) return nullptr;
  const TiledFamily& family = family_named(*name);
  if (const char* obstacle = family.obstacle(shape, gpu)) {
    refuse("the ", name_of(*name), " family ", obstacle,
           "; name another family, or leave the config to the library");
  }
  return takes(family, shape, gpu) ? &family : nullptr;
}

const Config* tuned_config(const ProblemClass& kind, const runtime::Gpu& gpu,
                           const TuningTable* table) {
  const auto* entry = table != nullptr ? table->find(kind, gpu) : nullptr;
  if (entry == nullptr) return nullptr;
  const std::string rule = broken_rule_on(gpu, entry->config);
  if (rule.empty()) return &entry->config;
  static std::atomic_flag warned;
  if (!warned.test_and_set()) {
    warn(concat("ignoring line ", entry->line, " of the tuning table on the ", gpu.name, ": ",
                rule));
  }
  return nullptr;
}

/// Also enters the config of a forward pass: the chosen one, else the tuned one, else the default.
const TiledFamily& choose_tiled_family(Plan& plan, const runtime::Gpu& gpu,
                                       const Preferences& preferences) {
  const ProblemShape& shape = plan.shape;
  const Config* chosen = std::get_if<Config>(&preferences.choice);
  if (chosen != nullptr && !shape.is_backward) {
    if (const ProblemClass needed = family_named(chosen->family()).class_for(shape);
        !needed.fits(*chosen)) {
      refuse("the config from ", preferences.origin, " is ", chosen->str(),
             ", but this call needs dtype ", needed.dtype, " and d_head ", needed.d_head);
    }
  }
  const TiledFamily* named = named_family(shape, gpu, preferences.family());
  const TiledFamily& usual = named != nullptr ? *named : cheapest_tiled(shape, gpu);
  if (shape.is_backward) return usual;

  if (named != nullptr && chosen != nullptr) {
    plan.config = *chosen;
    plan.origin = preferences.origin;
    plan.is_config_forced = true;
    return usual;
  }
  // A class depends on the batch, so its tuned config must not change a batch-invariant call's
  // bits. And none was tuned for a latent pair.
  const TuningTable* table =
      shape.features.invariant || shape.is_latent ? nullptr : preferences.table;
  if (const Config* tuned = tuned_config(usual.class_for(shape), gpu, table)) {
    const TiledFamily& family = family_named(tuned->family());
    if ((named != nullptr ? named == &family : takes(family, shape, gpu)) &&
        family.class_for(shape).fits(*tuned)) {
      plan.config = family.adapted(*tuned, shape.features);
      plan.origin = "the tuning table";
      return family;
    }
  }
  plan.config = usual.config_for(shape, gpu);
  plan.origin = has_measured_defaults(gpu) ? "the defaults measured on an H100" : "a rule of thumb";
  return usual;
}

/// Makes the rows of a request NaN if its length or one of its pages does not exist. The decode
/// family does that itself.
Launch spoil_bad_requests(const ProblemShape& shape) {
  return {{.kind = &kSpoilBadRequests,
           .variant = {.batching = shape.features.batching,
                       .paged = true,
                       .left_padded = shape.features.left_padded,
                       .max_scores = shape.features.max_scores},
           .threads = device::PageCheck::kThreads},
          [](const runtime::Kernel& kernel, const Call& call) {
            const device::SpoilArguments arguments{call.arguments,
                                                   page_check(call.problem, call.arguments.pages)};
            kernel.launch(arguments.check.blocks, &arguments, call.stream, {.is_dependent = true});
          }};
}

/// Every kernel looks for the end of a packed batch, where its offsets first fall. In a large batch
/// one kernel does that for all the others.
void add_sequence_count(Plan& plan) {
  constexpr std::int64_t kFewSequences = 512;
  const ProblemShape& shape = plan.shape;
  if (!shape.packed() || shape.batch <= kFewSequences || !shape.has_workspace || shape.empty())
    return;
  plan.counts_sequences = true;
  plan.workspace_bytes = std::max(plan.workspace_bytes, kWorkspaceHeaderBytes);
  plan.launches.insert(plan.launches.begin(), {{.kind = &kCountSequences, .threads = 32},
                                               [](const runtime::Kernel& kernel, const Call& call) {
                                                 device::Raggedness ragged = call.arguments.ragged;
                                                 if (call.problem.paged())
                                                   ragged.key_starts = {};  // they may well fall
                                                 kernel.launch(1, &ragged, call.stream);
                                               }});
}

void add_launches(Plan& plan, const runtime::Gpu& gpu, const Preferences& preferences) {
  const ProblemShape& shape = plan.shape;
  if ((shape.is_backward || shape.features.saves) && shape.dim > device::kLargestValueDim) {
    refuse("q has head dim ", shape.dim, ", but the GPU has gradients only up to ",
           device::kLargestValueDim, "; train latent attention in its expanded form");
  }
  if (shape.is_backward && (shape.empty() || shape.seq_k == 0)) {
    return BackwardWorkspace(shape, gpu).complete(plan);  // there are only gradients to zero
  }
  const KernelFamily* special = special_family(shape, gpu, preferences.choice);
  if (special != nullptr) plan.shape.max_decode_queries = special->takes_only_up_to(shape);
  if (special == nullptr || shape.mixed())
    choose_tiled_family(plan, gpu, preferences).add_launches(plan, gpu);
  if (special != nullptr) {
    special->add_launches(plan, gpu);
  } else if (shape.features.paged && shape.batch > 0 && !plan.checks_pages) {
    plan.launches.push_back(spoil_bad_requests(shape));
  }
}

void give_programs(KernelSpec& kernel, const ProblemShape& shape) {
  if (kernel.variant.score_mod) kernel.programs.score = shape.programs.score;
  if (kernel.variant.mask_mod) kernel.programs.mask = shape.programs.mask;
}

struct MemoisedPlan {
  ProblemShape shape;
  runtime::Gpu gpu;
  Preferences preferences;
  Plan plan;
};

/// A destructor or an exit handler may make a call after its thread's memo has been destroyed.
thread_local bool has_lost_memo = false;

/// It is bounded, because generation makes a new shape at every step.
struct Memo {
  ~Memo() { has_lost_memo = true; }

  std::array<std::shared_ptr<const MemoisedPlan>, 128> slots;
};

}  // namespace

Plan make_plan(const ProblemShape& shape, const runtime::Gpu& gpu, const Preferences& preferences) {
  // The Ampere backward reads no bitmaps, and a forced config was chosen for the tensor.
  const bool may_list = !std::holds_alternative<Config>(preferences.choice) &&
                        (!shape.is_backward || (preferences.family() != Family::ampere &&
                                                takes(family_named(Family::hopper), shape, gpu)));
  Plan plan{may_list ? with_listed_mask(shape) : shape};
  add_launches(plan, gpu, preferences);
  add_sequence_count(plan);
  for (Launch& launch : plan.launches) give_programs(launch.kernel, plan.shape);
  return plan;
}

std::vector<KernelSpec> possible_kernels(const Plan& plan, const runtime::Gpu& gpu) {
  std::vector<KernelSpec> kernels;
  if (plan.config) kernels = family_named(plan.config->family()).alternatives(plan, gpu);
  for (KernelSpec& kernel : kernels) give_programs(kernel, plan.shape);
  for (const Launch& launch : plan.launches) kernels.push_back(launch.kernel);
  return kernels;
}

Config tiled_config(const ProblemShape& shape, const runtime::Gpu& gpu,
                    const Preferences& preferences) {
  Plan plan{shape};
  choose_tiled_family(plan, gpu, preferences);
  return plan.config.value();
}

std::shared_ptr<const Plan> plan(const ProblemShape& shape, const runtime::Gpu& gpu,
                                 const KernelChoice& choice) {
  const Preferences preferences = user_preferences(choice);
  if (has_lost_memo) return std::make_shared<Plan>(make_plan(shape, gpu, preferences));
  thread_local Memo memo;
  auto& slot = memo.slots[(shape.hash() + gpu.index + gpu.sm_count) % memo.slots.size()];
  if (!slot || slot->shape != shape || slot->gpu != gpu || slot->preferences != preferences) {
    slot = std::make_shared<MemoisedPlan>(
        MemoisedPlan{shape, gpu, preferences, make_plan(shape, gpu, preferences)});
  }
  return {slot, &slot->plan};
}

}  // namespace tileattn::cuda
