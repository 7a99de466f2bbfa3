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
  /// Empty means the widest space of the GPU's family. Those of another dtype or head dim are
  /// passed over. The library's own choice always takes part, so tuning cannot make a call slower.
  std::vector<Config> candidates = {};

  int device = 0;

  /// Whether the winner goes to the tuning table, for all later calls of the shape's class.
  bool save = true;

  /// Called on the caller's thread. It may throw to stop the tuning.
  std::function<void(std::string_view stage, int done, int total)> progress = nullptr;
};

/// How one candidate fared.
struct Trial {
  enum class Outcome { timed, cannot_run, spills, wrong };

  Config config;
  std::optional<double> seconds = std::nullopt;  ///< of one call, unless it was dropped
  std::string dropped_because = {};
  Outcome outcome = Outcome::timed;
};

/// Compiles, checks and times the candidates on a GPU. The fastest comes first, the dropped last.
std::vector<Trial> tune(const Shape& shape, const TuneOptions& options = {});

}  // namespace tileattn
