#include "tileattn/precompile.hpp"

#include <algorithm>
#include <atomic>

#include "cuda/offline/reachable_kernels.hpp"
#include "cuda/tools/known_gpus.hpp"
#include "runtime/cubin_cache.hpp"
#include "util/text.hpp"
#include "util/threads.hpp"

namespace tileattn {
namespace {

struct Job {
  runtime::KernelSource source;
  std::string architecture;
};

/// The typical GPU of each architecture, then any present that share one: tuning is by product.
std::vector<runtime::Gpu> gpus_of(const std::vector<std::string>& architectures) {
  std::vector<runtime::Gpu> gpus(architectures.size());
  std::ranges::transform(architectures, gpus.begin(), cuda::known_gpu);
  for (int index = 0; index < runtime::gpu_count(); ++index) {
    try {
      const runtime::Gpu& present = runtime::gpu(index);
      if (std::ranges::count(gpus, present.capability, &runtime::Gpu::capability) > 0) {
        gpus.push_back(present);
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): too old to be of any of them
    }
  }
  return gpus;
}

std::vector<Job> jobs_for(const std::vector<runtime::Gpu>& gpus, const PrecompileOptions& options) {
  std::vector<Job> jobs;
  for (const runtime::Gpu& gpu : gpus) {
    const std::string architecture = runtime::architecture_of(gpu.capability);
    for (const runtime::KernelSource& source : cuda::reachable_kernels(gpu, options)) {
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

  const std::vector<Job> jobs = jobs_for(gpus_of(architectures), options);
  const int count = static_cast<int>(jobs.size());
  std::atomic<int> compiled = 0;
  const auto fill = [&](int index) {
    if (runtime::fill_entry(folder, jobs[index].source, jobs[index].architecture)) ++compiled;
  };
  run_in_parallel(count, fill, options.progress);
  return {.folder = folder, .kernels = count, .compiled = compiled};
}

}  // namespace tileattn
