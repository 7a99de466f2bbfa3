#include "cuda/offline/compile_all.hpp"

#include "runtime/cubin_cache.hpp"
#include "util/threads.hpp"

namespace tileattn::cuda {

std::vector<runtime::Cubin> compile_all(std::span<const runtime::KernelSource> sources,
                                        std::string_view architecture,
                                        const std::function<void(int done, int total)>& progress) {
  std::vector<runtime::Cubin> cubins(sources.size());
  run_in_parallel(
      static_cast<int>(sources.size()),
      [&](int index) { cubins[index] = runtime::cached_cubin(sources[index], architecture); },
      progress);
  return cubins;
}

}  // namespace tileattn::cuda
