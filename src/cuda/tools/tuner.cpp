#include "cuda/tools/tuner.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "cuda/configs/families.hpp"
#include "cuda/offline/compile_all.hpp"
#include "cuda/tools/trial_data.hpp"
#include "runtime/compiler.hpp"
#include "runtime/graph.hpp"
#include "util/fair_timing.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

/// The fastest kernels fill the registers to the brim, and often spill a little.
constexpr int kMostSpilledBytes = 512;
constexpr double kHopelessRatio = 1.15;

/// Each stage narrows the field down.
class Contest {
 public:
  Contest(const Problem& problem, std::span<const Config> candidates, const runtime::Gpu& gpu,
          const Progress& progress)
      : problem_(problem), gpu_(gpu), progress_(progress), data_(problem, gpu) {
    for (const Config& config : candidates) trials_.push_back({config});
  }

  void drop_misfits() {
    for (Trial& trial : trials_) {
      if (const char* rule = broken_rule_on(gpu_, trial.config)) {
        trial.dropped_because = rule;
      }
    }
  }

  void compile_and_drop_spillers() {
    const std::vector<Trial*> field = remaining();
    std::vector<runtime::KernelSource> sources;
    sources.reserve(field.size());
    for (const Trial* trial : field) sources.push_back(source_for(problem_, trial->config));
    const auto cubins = compile_all(sources, runtime::architecture_of(gpu_.capability),
                                    std::bind_front(progress_, "compiling"));
    for (std::size_t i = 0; i < field.size(); ++i) {
      const int spilled = runtime::resources_of(cubins[i]).spill_store_bytes;
      if (spilled > kMostSpilledBytes) {
        field[i]->dropped_because = concat("spills ", spilled, " bytes");
      }
    }
  }

  void drop_wrong_ones() {
    const std::vector<Trial*> field = remaining();
    for (int done = 0; Trial* trial : field) {
      data_.poison_output();
      launch_forward(data_.problems().front(), trial->config, gpu_, nullptr);
      if (!data_.output_is_right()) trial->dropped_because = "gives a wrong result";
      progress_("checking", ++done, static_cast<int>(field.size()));
    }
  }

  void time_the_rest() {
    const std::vector<Trial*> field = remaining();
    std::vector<Burst> bursts;
    bursts.reserve(field.size());
    for (const Trial* trial : field) {
      const auto graph = std::make_shared<runtime::Graph>(gpu_, [&](void* stream) {
        for (const Problem& problem : data_.problems()) {
          launch_forward(problem, trial->config, gpu_, stream);
        }
      });
      bursts.emplace_back([graph](int runs) { return graph->seconds(runs); });
    }
    const std::vector<double> seconds = median_seconds(
        bursts,
        {.hopeless_ratio = kHopelessRatio, .progress = std::bind_front(progress_, "timing")});
    for (std::size_t i = 0; i < field.size(); ++i) {
      field[i]->seconds = seconds[i] / static_cast<double>(data_.problems().size());
    }
  }

  std::vector<Trial> ranking() && {
    std::ranges::stable_sort(trials_, {},
                             [](const Trial& trial) { return trial.seconds.value_or(HUGE_VAL); });
    return std::move(trials_);
  }

 private:
  std::vector<Trial*> remaining() {
    std::vector<Trial*> field;
    for (Trial& trial : trials_) {
      if (trial.dropped_because.empty()) field.push_back(&trial);
    }
    return field;
  }

  const Problem& problem_;
  const runtime::Gpu& gpu_;
  const Progress& progress_;
  TrialData data_;
  std::vector<Trial> trials_;
};

}  // namespace

std::vector<Trial> run_trials(const Problem& problem, std::span<const Config> candidates,
                              const runtime::Gpu& gpu, const Progress& progress) {
  const Progress report = progress ? progress : [](std::string_view, int, int) {};
  Contest contest(problem, candidates, gpu, report);
  contest.drop_misfits();
  contest.compile_and_drop_spillers();
  contest.drop_wrong_ones();
  contest.time_the_rest();
  return std::move(contest).ranking();
}

}  // namespace tileattn::cuda
