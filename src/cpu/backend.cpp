#include "cpu/backend.hpp"

#include <optional>

#include "cpu/backward_schedule.hpp"
#include "cpu/captured_gradient.hpp"
#include "cpu/gradient_sums.hpp"
#include "cpu/schedule.hpp"
#include "cpu/score_mod.hpp"
#include "util/threads.hpp"

namespace tileattn::cpu {

void attention(const Problem& problem, const InstructionSet& isa, int max_threads) {
  const InstructionSet kernels = kernels_for(isa, problem.dtype);
  Schedule schedule(problem, kernels, max_threads);
  run_on_threads(schedule.threads(), [&] {
    const DefaultFloatingPointMode mode;
    kernels.forward(problem, schedule);
  });
}

void backward(const BackwardProblem& problem, const InstructionSet& isa, int max_threads) {
  std::optional<GradientSums> d_bias;
  std::optional<GradientSums> d_sinks;
  if (problem.d_bias) d_bias.emplace(problem, problem.d_bias);
  if (problem.d_sinks) d_sinks.emplace(problem, problem.d_sinks);
  for (const std::optional<View>& gradient : problem.d_captured) {
    if (gradient) CapturedGradient::clear(*gradient);
  }

  if (problem.kv_heads > 0) {
    const InstructionSet kernels = kernels_for(isa, problem.dtype);
    const bool shares_sums = (d_bias && d_bias->is_shared()) || has_captured_gradients(problem);
    BackwardSchedule schedule(problem, kernels, shares_sums, max_threads);
    run_on_threads(schedule.threads(), [&] {
      const DefaultFloatingPointMode mode;
      Claim claim(schedule);
      kernels.backward(problem, claim, d_bias ? &*d_bias : nullptr, d_sinks ? &*d_sinks : nullptr);
    });
  }

  const DefaultFloatingPointMode mode;
  if (d_bias) d_bias->write(isa);
  if (d_sinks) d_sinks->write(isa);
}

}  // namespace tileattn::cpu
