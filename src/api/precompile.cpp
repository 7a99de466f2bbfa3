#include "tileattn/precompile.hpp"

#include <algorithm>
#include <atomic>

#include "core/parallel_jobs.hpp"
#include "core/text.hpp"
#include "cuda/offline/known_cards.hpp"
#include "cuda/offline/reachable_kernels.hpp"
#include "runtime/cache_folder.hpp"

namespace tileattn {
namespace {

struct Job {
  runtime::KernelSource source;
  std::string architecture;
};

/// The typical card of each architecture, then any present that share one: tuning is by product.
std::vector<runtime::Card> cards_of(const std::vector<std::string>& architectures) {
  std::vector<runtime::Card> cards(architectures.size());
  std::ranges::transform(architectures, cards.begin(), cuda::known_card);
  for (int index = 0; index < runtime::card_count(); ++index) {
    try {
      const runtime::Card& present = runtime::card(index);
      if (std::ranges::count(cards, present.capability, &runtime::Card::capability) > 0) {
        cards.push_back(present);
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): too old to be of any of them
    }
  }
  return cards;
}

std::vector<Job> jobs_for(const std::vector<runtime::Card>& cards,
                          const PrecompileOptions& options) {
  std::vector<Job> jobs;
  for (const runtime::Card& card : cards) {
    const std::string architecture = runtime::architecture_of(card.capability);
    for (const runtime::KernelSource& source : cuda::reachable_kernels(card, options)) {
      const bool is_new = std::ranges::none_of(jobs, [&](const Job& job) {
        return job.architecture == architecture && job.source.name == source.name;
      });
      if (is_new) jobs.push_back({source, architecture});
    }
  }
  return jobs;
}

}  // namespace

Precompiled precompile(const std::vector<std::string>& architectures,
                       const PrecompileOptions& options) {
  if (architectures.empty()) refuse("architectures is empty; name one such as \"sm_90a\"");
  const auto folder = options.folder ? *options.folder : runtime::required_cache_folder();
  if (folder.empty()) refuse("folder is empty; name one, or leave it out to fill the usual cache");

  const std::vector<Job> jobs = jobs_for(cards_of(architectures), options);
  const int count = static_cast<int>(jobs.size());
  std::atomic<int> compiled = 0;
  const auto fill = [&](int index) {
    if (runtime::fill_entry(folder, jobs[index].source, jobs[index].architecture)) ++compiled;
  };
  run_in_parallel(count, fill, options.progress);
  return {.folder = folder, .kernels = count, .compiled = compiled};
}

}  // namespace tileattn
