// The CPU back end. Each call returns when it is done, and the number of threads changes no bit.
#pragma once

#include <cfenv>

#include "core/merge_problem.hpp"
#include "core/problem.hpp"
#include "core/requests.hpp"
#include "cpu/dispatch.hpp"

namespace tileattn::cpu {

/// The problem must not be empty.
void attention(const Problem& problem, const InstructionSet& isa = instruction_set(),
               int max_threads = thread_count());

/// The problem may be empty.
void backward(const BackwardProblem& problem, const InstructionSet& isa = instruction_set(),
              int max_threads = thread_count());

/// The problem must have blocks.
void classify_blocks(const ClassifyProblem& problem);

void merge(const MergeProblem& problem);

/// Runs on this thread. The problem must not be empty.
void append(const AppendProblem& problem);

/// While it lives, this thread rounds to nearest, keeps subnormals and traps nothing. Otherwise a
/// row's bits would depend on the mode of whichever thread computed it.
class DefaultFloatingPointMode {
 public:
  DefaultFloatingPointMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatingPointMode() { std::fesetenv(&saved_); }
  DefaultFloatingPointMode(const DefaultFloatingPointMode&) = delete;
  DefaultFloatingPointMode& operator=(const DefaultFloatingPointMode&) = delete;

 private:
  std::fenv_t saved_{};
};

}  // namespace tileattn::cpu
