#pragma once

#include <optional>
#include <string>
#include <vector>

#include "substitute/instructions.hpp"

namespace emulator {

struct Launch {
  EntryPoint kernel;
  std::vector<char> arguments;
  int blocks;
  int threads;
  int shared_bytes;
  unsigned seed;
  int cluster_size = 1;
  bool is_dependent = false;
};

struct Outcome {
  std::optional<std::string> fault;
  long bank_conflicts = 0;
};

/// Runs the clusters one after another in a seeded random order, and stops at the first fault.
Outcome run(const Launch& launch);

}  // namespace emulator
