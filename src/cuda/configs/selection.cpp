#include "cuda/configs/selection.hpp"

#include <atomic>
#include <cstdlib>

#include "core/config/fields.hpp"
#include "core/describe.hpp"
#include "cuda/common/tuning_file.hpp"
#include "cuda/configs/families.hpp"
#include "cuda/variant.hpp"
#include "device/shared/hopper_rules.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

KernelChoice read_forced_choice() {
  const char* text = std::getenv("TILEATTN_CONFIG");
  if (text == nullptr || *text == '\0') return {};
  try {
    return parse_kernel_choice(text);
  } catch (const Error& error) {
    refuse("TILEATTN_CONFIG: ", error.what());
  }
}

const KernelChoice& forced_choice() {
  static const KernelChoice choice = read_forced_choice();  // runs again if it threw
  return choice;
}

/// Tables are never freed, because another thread may be reading one.
struct UserTable {
  TuningTable table;
  const UserTable* previous = nullptr;
};
std::atomic<const UserTable*> user_table = nullptr;

}  // namespace

void reread_tuning_table() {
  auto* const fresh = new UserTable;
  std::string warning;
  if (const auto file = tuning_table_path()) {
    try {
      fresh->table = read_tuning_table(*file);
      if (const auto& complaints = fresh->table.complaints(); !complaints.empty()) {
        warning = concat("ignoring part of the tuning table ", file->string(), ", ", complaints[0]);
        if (complaints.size() > 1) {
          warning += concat(" (and ", complaints.size() - 1, " more lines)");
        }
      }
    } catch (const Error& error) {
      warning = error.what();
    }
  }
  fresh->previous = user_table.exchange(fresh);
  if (!warning.empty()) warn(warning);
}

bool fits(const Config& config, const ProblemClass& problem) {
  return config.dtype() == problem.dtype && config.d_head() == problem.d_head;
}

Selection tuned_or_default(const ProblemClass& problem, const runtime::Gpu& gpu,
                           std::optional<Family> family) {
  if (user_table.load() == nullptr) reread_tuning_table();
  const auto* entry = user_table.load()->table.find(problem, gpu);
  if (entry != nullptr && (!family || *family == entry->config.family())) {
    const char* rule = broken_rule_on(gpu, entry->config);
    if (rule == nullptr) return {entry->config, "the tuning table"};
    static std::atomic_flag warned;
    if (!warned.test_and_set()) {
      warn(concat("ignoring line ", entry->line, " of the tuning table on the ", gpu.name, ": ",
                  rule));
    }
  }
  const bool is_hopper = family.value_or(best_family_for(gpu, problem.d_head)) == Family::hopper;
  if (is_hopper && problem.d_head > device::hopper::kLargestHeadDim) {
    refuse("the hopper family takes head dims up to ", device::hopper::kLargestHeadDim,
           "; for wider heads name the ampere family, or leave the config to the library");
  }
  return {is_hopper ? Config(default_hopper_config(problem)) : default_ampere_config(problem, gpu),
          has_measured_defaults(gpu) ? "the defaults measured on an H100" : "a rule of thumb"};
}

Selection select(const ProblemClass& problem, const runtime::Gpu& gpu, const KernelChoice& choice) {
  if (const auto* chosen = std::get_if<Config>(&choice)) return {*chosen, "the caller", true};
  if (const auto* forced = std::get_if<Config>(&forced_choice())) {
    if (!fits(*forced, problem)) {
      refuse("TILEATTN_CONFIG is ", forced->str(), ", but this call needs dtype ", problem.dtype,
             " and d_head ", problem.d_head);
    }
    return {*forced, "TILEATTN_CONFIG", true};
  }
  return tuned_or_default(problem, gpu, named_family(choice));
}

std::optional<Family> named_family(const KernelChoice& choice) {
  const KernelChoice& named =
      std::holds_alternative<std::monostate>(choice) ? forced_choice() : choice;
  if (const auto* config = std::get_if<Config>(&named)) return config->family();
  if (const auto* family = std::get_if<Family>(&named)) return *family;
  return std::nullopt;
}

Config config_for(const Problem& problem, const Selection& selection) {
  const int bias_bytes = problem.bias ? static_cast<int>(size_of(problem.bias.dtype)) : 0;
  // Two flags of a mask take a register.
  const int mask_bytes = mask_kind(problem) == device::Mask::per_score ? 2 : 0;
  // Of a mask of keys, most blocks cost one vote.
  const ExtraWork work{problem.softcap != 0 || problem.alibi_slopes || bias_bytes + mask_bytes > 0,
                       bias_bytes + mask_bytes};
  if (!work.modifies_scores || selection.is_forced) return selection.config;
  return with_fields(selection.config,
                     [&](const auto& fields) { return Config(adapted(fields, work)); });
}

}  // namespace tileattn::cuda
