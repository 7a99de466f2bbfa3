// From a problem's shape to its launches. Calls, workspace sizes and every tool ask here.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "cuda/common/family.hpp"
#include "cuda/common/tuning_table.hpp"

namespace tileattn::cuda {

/// What overrules the costs and the default configs.
struct Preferences {
  KernelChoice choice = {};
  std::string_view origin = "the caller";  ///< of a config in the choice
  const TuningTable* table = nullptr;

  friend bool operator==(const Preferences&, const Preferences&) = default;

  [[nodiscard]] std::optional<Family> family() const {
    if (const auto* config = std::get_if<Config>(&choice)) return config->family();
    if (const auto* name = std::get_if<Family>(&choice)) return *name;
    return std::nullopt;
  }
};

/// The caller's choice, TILEATTN_CONFIG and the user's tuning table. The last two are read once.
Preferences user_preferences(const KernelChoice& choice = {});

const TuningTable& user_tuning_table();
void reread_tuning_table();

/// The GPU need not be present, nor have room for the plan's config. Only a backward pass may be
/// empty. Throws if a named family cannot take the problem.
Plan make_plan(const ProblemShape& shape, const runtime::Gpu& gpu,
               const Preferences& preferences = {});

/// The plan's kernels, and those that its family may take for other sizes.
std::vector<KernelSpec> possible_kernels(const Plan& plan, const runtime::Gpu& gpu);

/// The config that a forward pass gets among the tiled families, even if another is cheaper.
Config tiled_config(const ProblemShape& shape, const runtime::Gpu& gpu,
                    const Preferences& preferences = {});

/// make_plan() with the user's preferences, and memoised on each thread.
std::shared_ptr<const Plan> plan(const ProblemShape& shape, const runtime::Gpu& gpu,
                                 const KernelChoice& choice);

}  // namespace tileattn::cuda
