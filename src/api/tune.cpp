#include "tileattn/tune.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <memory>
#include <span>

#include "core/describe.hpp"
#include "core/validate/attention.hpp"
#include "cuda/backend.hpp"
#include "cuda/common/tuning_file.hpp"
#include "cuda/families.hpp"
#include "cuda/plan.hpp"
#include "cuda/tools/trial_data.hpp"
#include "runtime/compiler.hpp"
#include "runtime/cubin_cache.hpp"
#include "runtime/graph.hpp"
#include "util/fair_timing.hpp"
#include "util/text.hpp"
#include "util/threads.hpp"

namespace tileattn {
namespace {

using Progress = decltype(TuneOptions::progress);

/// The fastest kernels fill the registers to the brim, and often spill a little.
constexpr int kMostSpilledBytes = 512;
constexpr double kHopelessRatio = 1.15;

void drop(Trial& trial, Trial::Outcome outcome, std::string reason) {
  trial.outcome = outcome;
  trial.dropped_because = std::move(reason);
}

/// Each stage drops some candidates.
class Tuner {
 public:
  Tuner(const Problem& problem, std::span<const Config> candidates, const runtime::Gpu& gpu,
        const Progress& progress)
      : problem_(problem), gpu_(gpu), progress_(progress), data_(problem, gpu) {
    for (const Config& config : candidates) trials_.push_back({config});
  }

  void drop_misfits() {
    for (Trial& trial : trials_) {
      const std::string rule = cuda::broken_rule_on(gpu_, trial.config);
      if (!rule.empty()) drop(trial, Trial::Outcome::cannot_run, rule);
    }
  }

  void compile_and_drop_spillers() {
    const std::vector<Trial*> trials = remaining();
    const auto compile = [&](int index) {
      const cuda::Plan plan =
          cuda::make_plan(cuda::shape_of(problem_), gpu_, {trials[index]->config});
      const runtime::Cubin cubin = runtime::cached_cubin(plan.launches.front().kernel.source(),
                                                         runtime::architecture_of(gpu_.capability));
      const int spilled = runtime::resources_of(cubin).spill_store_bytes;
      if (spilled > kMostSpilledBytes) {
        drop(*trials[index], Trial::Outcome::spills, concat("spills ", spilled, " bytes"));
      }
    };
    run_in_parallel(static_cast<int>(trials.size()), compile,
                    std::bind_front(progress_, "compiling"));
  }

  void drop_wrong_ones() {
    const std::vector<Trial*> trials = remaining();
    for (int done = 0; Trial* trial : trials) {
      data_.poison_output();
      cuda::attention(data_.problems().front(), trial->config, nullptr);
      if (!data_.output_is_right()) drop(*trial, Trial::Outcome::wrong, "gives a wrong result");
      progress_("checking", ++done, static_cast<int>(trials.size()));
    }
  }

  void time_the_rest() {
    const std::vector<Trial*> trials = remaining();
    std::vector<Burst> bursts;
    bursts.reserve(trials.size());
    for (const Trial* trial : trials) {
      const auto graph = std::make_shared<runtime::Graph>(gpu_, [&](void* stream) {
        for (const Problem& problem : data_.problems()) {
          cuda::attention(problem, trial->config, stream);
        }
      });
      bursts.emplace_back([graph](int runs) { return graph->seconds(runs); });
    }
    const std::vector<double> seconds = median_seconds(
        bursts,
        {.hopeless_ratio = kHopelessRatio, .progress = std::bind_front(progress_, "timing")});
    for (std::size_t i = 0; i < trials.size(); ++i) {
      trials[i]->seconds = seconds[i] / static_cast<double>(data_.problems().size());
    }
  }

  std::vector<Trial> ranking() && {
    std::ranges::stable_sort(trials_, {},
                             [](const Trial& trial) { return trial.seconds.value_or(HUGE_VAL); });
    return std::move(trials_);
  }

 private:
  std::vector<Trial*> remaining() {
    std::vector<Trial*> trials;
    for (Trial& trial : trials_) {
      if (trial.outcome == Trial::Outcome::timed) trials.push_back(&trial);
    }
    return trials;
  }

  const Problem& problem_;
  const runtime::Gpu& gpu_;
  const Progress& progress_;
  cuda::TrialData data_;
  std::vector<Trial> trials_;
};

std::vector<Config> candidates_for(const cuda::ProblemShape& shape, const runtime::Gpu& gpu,
                                   const std::vector<Config>& given) {
  const cuda::TiledFamily& family = cuda::family_named(cuda::tiled_config(shape, gpu).family());
  const cuda::ProblemClass problem = cuda::class_of(shape);
  if (family.class_for(shape) != problem)
    refuse("dtype is e4m3, whose configs need a Hopper GPU and a d_head of 64, 128, 192 or 256");
  std::vector<Config> fitting;
  const auto add = [&](const Config& config) {
    if (problem.fits(config) && std::ranges::find(fitting, config) == fitting.end()) {
      fitting.push_back(config);
    }
  };
  const Space widest = family.widest_space();
  std::ranges::for_each(given.empty() ? configs(widest, problem.dtype, problem.d_head) : given,
                        add);
  if (fitting.empty()) {
    refuse("none of the ", given.size(), " candidates has dtype ", problem.dtype, " and d_head ",
           problem.d_head, ", as the shape needs");
  }
  add(cuda::tiled_config(shape, gpu, {.table = &cuda::user_tuning_table()}));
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
  const runtime::Gpu gpu = runtime::Stream(options.device).gpu();

  const Progress progress = options.progress ? options.progress : [](std::string_view, int, int) {};
  Tuner tuner(problem, candidates_for(cuda::shape_of(problem), gpu, options.candidates), gpu,
              progress);
  tuner.drop_misfits();
  tuner.compile_and_drop_spillers();
  tuner.drop_wrong_ones();
  tuner.time_the_rest();
  std::vector<Trial> trials = std::move(tuner).ranking();
  const Trial& best = trials.front();
  if (!best.seconds) {
    fail("every candidate was dropped; ", best.config.str(), " ", best.dropped_because);
  }
  if (options.save) {
    cuda::save_winner(table, gpu, cuda::class_of(cuda::shape_of(problem)), best.config,
                      describe_win(problem, *best.seconds));
    cuda::reread_tuning_table();
  }
  return trials;
}

}  // namespace tileattn
