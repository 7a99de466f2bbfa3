#include "tileattn/tune.hpp"

#include <algorithm>
#include <iomanip>

#include "core/describe.hpp"
#include "core/shape.hpp"
#include "cuda/common/tuning_file.hpp"
#include "cuda/configs/families.hpp"
#include "cuda/configs/selection.hpp"
#include "cuda/tools/tuner.hpp"
#include "tileattn/config_space.hpp"
#include "util/text.hpp"

namespace tileattn {
namespace {

std::vector<Config> candidates_for(const cuda::ProblemClass& problem, const runtime::Gpu& gpu,
                                   const std::vector<Config>& given) {
  std::vector<Config> fitting;
  const auto add = [&](const Config& config) {
    if (cuda::fits(config, problem) && std::ranges::find(fitting, config) == fitting.end()) {
      fitting.push_back(config);
    }
  };
  const Space widest =
      cuda::best_family_for(gpu, problem.d_head) == Family::hopper ? Space::hopper : Space::full;
  std::ranges::for_each(given.empty() ? configs(widest, problem.dtype, problem.d_head) : given,
                        add);
  if (fitting.empty()) {
    refuse("none of the ", given.size(), " candidates has dtype ", problem.dtype, " and d_head ",
           problem.d_head, ", as the shape needs");
  }
  add(cuda::tuned_or_default(problem, gpu).config);
  return fitting;
}

std::filesystem::path savable_table() {
  const auto file = cuda::tuning_table_path();
  if (!file) fail("there is no home folder for the tuning table; set TILEATTN_TUNING_TABLE");
  cuda::require_savable(*file);
  return *file;
}

std::string describe_win(const Problem& problem, double seconds) {
  return concat(std::fixed, std::setprecision(1), useful_flops(problem) / seconds / 1e12,
                " TFLOP/s at ", Axes{problem.batch, problem.seq_q, problem.heads, problem.dim},
                " with ", problem.seq_k, " keys");
}

}  // namespace

std::vector<Trial> tune(const Shape& shape, const TuneOptions& options) {
  const Problem problem = problem_of(shape, options.device);
  // Before the work, so that none is done in vain.
  const std::filesystem::path table = options.save ? savable_table() : "";
  const runtime::Gpu& gpu = runtime::gpu_for(options.device, nullptr);
  const cuda::ProblemClass problem_class = cuda::class_of(problem);

  std::vector<Trial> trials = cuda::run_trials(
      problem, candidates_for(problem_class, gpu, options.candidates), gpu, options.progress);
  const Trial& best = trials.front();
  if (!best.seconds) {
    fail("every candidate was dropped; ", best.config.str(), " ", best.dropped_because);
  }
  if (options.save) {
    cuda::save_winner(table, gpu, problem_class, best.config, describe_win(problem, *best.seconds));
    cuda::reread_tuning_table();
  }
  return trials;
}

}  // namespace tileattn
