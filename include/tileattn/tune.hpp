#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tileattn/config.hpp"
#include "tileattn/shape.hpp"

namespace tileattn {

struct TuneOptions {
  /// Empty means the widest space of the GPU's family. Configs for another dtype or head dim are
  /// skipped. The library's own choice is always included, so tuning cannot make a call slower.
  std::vector<Config> candidates = {};

  int device = 0;

  /// Saves the fastest config in the tuning table, for later calls of the same problem class.
  bool save = true;

  /// Called on the caller's thread. It may throw to stop the tuning.
  std::function<void(std::string_view stage, int done, int total)> progress = nullptr;
};

/// The result for one candidate.
struct Trial {
  enum class Outcome { timed, cannot_run, spills, wrong };

  Config config;
  std::optional<double> seconds = std::nullopt;  ///< of one call, unless it was dropped
  std::string dropped_because = {};
  Outcome outcome = Outcome::timed;
};

/// Autotunes: compiles, checks and times the candidates. The fastest is first, dropped ones last.
std::vector<Trial> tune(const Shape& shape, const TuneOptions& options = {});

}  // namespace tileattn
