// Which config a problem gets.
#pragma once

#include <optional>
#include <string_view>

#include "cuda/common/problem_class.hpp"
#include "cuda/configs/default_config.hpp"
#include "runtime/gpu.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

struct Selection {
  Config config;
  std::string_view origin;  ///< completes the sentence "chosen by ..."
  bool is_forced = false;
};

/// The first of: the caller's config, TILEATTN_CONFIG, the user's tuning table, the default.
/// The GPU need not be present. The variable and the table are read once.
Selection select(const ProblemClass& problem, const runtime::Gpu& gpu,
                 const KernelChoice& choice = {});

/// The same from the tuning table on, within one family if that is given.
Selection tuned_or_default(const ProblemClass& problem, const runtime::Gpu& gpu,
                           std::optional<Family> family = std::nullopt);

/// That of the caller's choice or, failing that, of TILEATTN_CONFIG.
std::optional<Family> named_family(const KernelChoice& choice);

/// The config that a call runs: the selection, adapted to the features unless it was forced.
Config config_for(const Problem& problem, const Selection& selection);

void reread_tuning_table();

/// Whether the config has the problem's dtype and head dim.
bool fits(const Config& config, const ProblemClass& problem);

}  // namespace tileattn::cuda
