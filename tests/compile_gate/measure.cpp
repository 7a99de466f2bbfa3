#include "measure.hpp"

#include <cstdlib>
#include <filesystem>

#include "runtime/compiler.hpp"
#include "runtime/cubin_cache.hpp"
#include "util/threads.hpp"

namespace tileattn::compile_gate {
namespace {

namespace fs = std::filesystem;

/// A cache's key leaves out the compiler, so each compiler gets a folder. What older device sources
/// gave is dropped.
void choose_cache_folder() {
  const fs::path all = TILEATTN_GATE_CACHE;
  const fs::path current = all / runtime::embedded_sources_digest();
  if (!fs::exists(current)) fs::remove_all(all);
  setenv("TILEATTN_CACHE_DIR", (current / compiler_name()).c_str(), 1);
}

}  // namespace

std::string compiler_name() { return runtime::compile({"nothing", ""}, "sm_80").compiler; }

std::vector<Measurement> measure(const std::vector<GatedKernel>& kernels) {
  choose_cache_folder();
  std::vector<Measurement> measurements(kernels.size());
  const auto measure_one = [&](int index) {
    const GatedKernel& kernel = kernels[index];
    const runtime::Cubin cubin = runtime::cached_cubin(kernel.source, kernel.architecture());
    measurements[index] = {kernel, runtime::resources_of(cubin)};
  };
  run_in_parallel(static_cast<int>(kernels.size()), measure_one, {});
  return measurements;
}

}  // namespace tileattn::compile_gate
