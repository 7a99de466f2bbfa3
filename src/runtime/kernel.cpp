#include "runtime/kernel.hpp"

#include <array>
#include <string>

#include "core/text.hpp"
#include "runtime/context.hpp"
#include "runtime/cubin_cache.hpp"
#include "runtime/driver.hpp"

namespace tileattn::runtime {
namespace {

CUmodule load_module(const Driver& cuda, const Card& card, const KernelSource& source) {
  const std::string architecture = architecture_of(card.capability);
  CUmodule loaded = nullptr;
  const auto stored = find_cubin(source, architecture);
  if (stored) {
    const CUresult result = cuda.cuModuleLoadData(&loaded, stored->image.data());
    if (result == CUDA_SUCCESS) return loaded;
    // Compiling again cures an entry from a compiler too new for this driver, but not a full card.
    if (result == CUDA_ERROR_OUT_OF_MEMORY) cuda.check(result, "load ", source.name);
  }
  const Cubin cubin =
      stored ? compile_and_store(source, architecture) : cached_cubin(source, architecture);
  cuda.check(cuda.cuModuleLoadData(&loaded, cubin.image.data()), "load ", source.name,
             ", compiled for ", architecture, " by ", cubin.compiler);
  return loaded;
}

void reserve_shared_memory(const Driver& cuda, CUfunction function, int bytes) {
  cuda.check(
      cuda.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes),
      "give a kernel ", bytes, " bytes of shared memory");
  cuda.check(cuda.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                     CU_SHAREDMEM_CARVEOUT_MAX_SHARED),
             "prefer shared memory to L1 cache");
}

/// A launch as the driver's newer functions take it.
class DriverLaunch {
 public:
  DriverLaunch(unsigned ctas, unsigned threads, unsigned shared_bytes, void* stream,
               LaunchOptions options)
      : config_{.gridDimX = ctas,
                .gridDimY = 1,
                .gridDimZ = 1,
                .blockDimX = threads,
                .blockDimY = 1,
                .blockDimZ = 1,
                .sharedMemBytes = shared_bytes,
                .hStream = static_cast<CUstream>(stream),
                .attrs = attributes_.data(),
                .numAttrs = 0} {
    if (options.cluster > 1) {
      add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {
          static_cast<unsigned>(options.cluster), 1, 1};
    }
    if (options.starts_early) {
      add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
          .programmaticStreamSerializationAllowed = 1;
    }
  }
  DriverLaunch(const DriverLaunch&) = delete;
  DriverLaunch& operator=(const DriverLaunch&) = delete;

  [[nodiscard]] const CUlaunchConfig* config() const { return &config_; }

 private:
  CUlaunchAttributeValue& add(CUlaunchAttributeID id) {
    CUlaunchAttribute& attribute = attributes_.at(config_.numAttrs++);
    attribute.id = id;
    return attribute.value;
  }

  std::array<CUlaunchAttribute, 2> attributes_{};
  CUlaunchConfig config_;
};

int count_resident_pairs(const Driver& cuda, CUfunction function, int threads, int shared_bytes) {
  const DriverLaunch pair(2, threads, shared_bytes, nullptr, {.cluster = 2});
  int pairs = 0;
  const CUresult result = cuda.cuOccupancyMaxActiveClusters(&pairs, function, pair.config());
  return result == CUDA_SUCCESS ? pairs : 0;
}

/// Older drivers cannot record such a launch in a graph.
bool records_early_starts(const Driver& cuda) {
  int version = 0;
  return cuda.cuDriverGetVersion(&version) == CUDA_SUCCESS && version >= 12030;
}

}  // namespace

Kernel::Kernel(const Card& card, const KernelSource& source, int threads, int shared_bytes)
    : threads_(threads), shared_bytes_(shared_bytes) {
  if (shared_bytes > card.shared_bytes_per_cta) {
    refuse(source.name, " needs ", shared_bytes, " bytes of shared memory, but ", card.name,
           " allows ", card.shared_bytes_per_cta, ". Choose a config with smaller tiles.");
  }
  const Driver& cuda = driver();
  const RelaxedCaptureScope relaxed(cuda);
  context_ = retain_primary_context(cuda, card);
  const ContextScope current(cuda, context_);
  cuda.check(
      cuda.cuModuleGetFunction(&function_, load_module(cuda, card, source), source.name.c_str()),
      "find the function ", source.name);
  reserve_shared_memory(cuda, function_, shared_bytes);
  if (card.capability >= 90) {
    resident_pairs_ = count_resident_pairs(cuda, function_, threads, shared_bytes);
    may_start_early_ = records_early_starts(cuda);
  }
}

void Kernel::launch(unsigned ctas, const void* arguments, void* stream,
                    LaunchOptions options) const {
  const Driver& cuda = driver();
  const ContextScope current(cuda, context_);
  options.starts_early &= may_start_early_;
  const DriverLaunch launch(ctas, threads_, shared_bytes_, stream, options);
  std::array parameters = {const_cast<void*>(arguments)};  // the driver only reads it
  cuda.check(cuda.cuLaunchKernelEx(launch.config(), function_, parameters.data(), nullptr),
             "launch a kernel");
}

void Kernel::clear(std::uint32_t* counter, void* stream) const {
  const Driver& cuda = driver();
  const ContextScope current(cuda, context_);
  cuda.check(cuda.cuMemsetD32Async(reinterpret_cast<CUdeviceptr>(counter), 0, 1,
                                   static_cast<CUstream>(stream)),
             "clear the workspace");
}

}  // namespace tileattn::runtime
