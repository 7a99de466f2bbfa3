#include "tileattn/precompile.hpp"

#include <algorithm>
#include <atomic>
#include <map>

#include "cuda/tools/known_gpus.hpp"
#include "cuda/tools/reachable_kernels.hpp"
#include "cuda/tools/resized_calls.hpp"
#include "runtime/cubin_cache.hpp"
#include "util/text.hpp"
#include "util/threads.hpp"

namespace tileattn {
namespace {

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

/// The source of each kernel, by its architecture and its name.
auto sources_for(const std::vector<runtime::Gpu>& gpus, const PrecompileOptions& options) {
  std::map<std::pair<std::string, std::string>, runtime::KernelSource> sources;
  for (const runtime::Gpu& gpu : gpus) {
    for (const cuda::KernelSpec& kernel : cuda::reachable_kernels(gpu, options)) {
      sources[{runtime::architecture_of(gpu.capability), kernel.name()}] = kernel.source();
    }
  }
  return std::vector(sources.begin(), sources.end());
}

}  // namespace

Precompiled precompile(const std::vector<std::string>& architectures,
                       const PrecompileOptions& options) {
  if (architectures.empty()) refuse("architectures is empty; name one such as \"sm_90a\"");
  const auto folder = options.folder ? *options.folder : runtime::required_cache_folder();
  if (folder.empty()) refuse("folder is empty; name one, or leave it out to fill the usual cache");

  const auto sources = sources_for(gpus_of(architectures), options);
  const int count = static_cast<int>(sources.size());
  std::atomic<int> compiled = 0;
  const auto fill = [&](int index) {
    const auto& [key, source] = sources[index];
    if (runtime::fill_entry(folder, source, key.first)) ++compiled;
  };
  run_in_parallel(count, fill, options.progress);
  return {.folder = folder, .kernels = count, .compiled = compiled};
}

int warm_up(const std::function<void()>& examples) {
  return cuda::load_for_any_size(cuda::logged_calls(examples));
}

}  // namespace tileattn
