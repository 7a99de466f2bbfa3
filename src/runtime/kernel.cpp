#include "runtime/kernel.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "runtime/context.hpp"
#include "runtime/cubin_cache.hpp"
#include "runtime/driver.hpp"
#include "util/text.hpp"

namespace tileattn::runtime {
namespace {

/// A library, unlike a module, belongs to no context. The driver may put off reading it until a
/// context asks for its function, so the current one does.
CUresult try_to_load(const Driver& cuda, const Cubin& cubin, const std::string& name,
                     CUkernel& kernel) {
  CUlibrary library = nullptr;
  CUresult result = cuda.cuLibraryLoadData(&library, cubin.image.data(), nullptr, nullptr, 0,
                                           nullptr, nullptr, 0);
  if (result != CUDA_SUCCESS) return result;
  CUfunction function = nullptr;
  result = cuda.cuLibraryGetKernel(&kernel, library, name.c_str());
  if (result == CUDA_SUCCESS) result = cuda.cuKernelGetFunction(&function, kernel);
  if (result != CUDA_SUCCESS) cuda.cuLibraryUnload(library);
  return result;
}

CUkernel load_kernel(const Driver& cuda, const Gpu& gpu, const KernelSource& source) {
  const std::string architecture = architecture_of(gpu.capability);
  CUkernel kernel = nullptr;
  const auto stored = find_cubin(source, architecture);
  if (stored) {
    const CUresult result = try_to_load(cuda, *stored, source.name, kernel);
    if (result == CUDA_SUCCESS) return kernel;
    // Compiling again cures an entry from a compiler too new for this driver, but not a full GPU.
    if (result == CUDA_ERROR_OUT_OF_MEMORY) cuda.check(result, "load ", source.name);
  }
  const Cubin cubin =
      stored ? compile_and_store(source, architecture) : cached_cubin(source, architecture);
  cuda.check(try_to_load(cuda, cubin, source.name, kernel), "load ", source.name, ", compiled for ",
             architecture, " by ", cubin.compiler);
  return kernel;
}

/// For every context of the current one's GPU.
void reserve_shared_memory(const Driver& cuda, CUkernel kernel, int bytes) {
  CUdevice device = 0;
  cuda.check(cuda.cuCtxGetDevice(&device), "find the GPU of a context");
  cuda.check(cuda.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes,
                                       kernel, device),
             "give a kernel ", bytes, " bytes of shared memory");
  cuda.check(cuda.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                       CU_SHAREDMEM_CARVEOUT_MAX_SHARED, kernel, device),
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
    if (options.is_dependent) {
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

int count_resident_pairs(const Context& context, CUkernel kernel, int threads, int shared_bytes) {
  if (context.gpu.capability < 90) return 0;
  const Driver& cuda = driver();
  const RelaxedCaptureScope relaxed(cuda);
  CUfunction function = nullptr;
  cuda.check(cuda.cuKernelGetFunction(&function, kernel), "load a kernel into a context");
  const DriverLaunch pair(2, threads, shared_bytes, nullptr, {.cluster = 2});
  int pairs = 0;
  const CUresult result = cuda.cuOccupancyMaxActiveClusters(&pairs, function, pair.config());
  return result == CUDA_SUCCESS ? pairs : 0;
}

}  // namespace

Kernel::Kernel(const Gpu& gpu, const KernelSource& source, int threads, int shared_bytes,
               bool needs_l1)
    : threads_(threads), shared_bytes_(shared_bytes) {
  if (shared_bytes > gpu.shared_bytes_per_cta) {
    refuse(source.name, " needs ", shared_bytes, " bytes of shared memory, but ", gpu.name,
           " allows ", gpu.shared_bytes_per_cta, ". Choose a config with smaller tiles.");
  }
  const Driver& cuda = driver();
  const RelaxedCaptureScope relaxed(cuda);
  const ContextScope current(context_of(gpu.index));
  kernel_ = load_kernel(cuda, gpu, source);
  if (!needs_l1) reserve_shared_memory(cuda, kernel_, shared_bytes);
  // Older drivers cannot record such a launch in a graph.
  may_be_dependent_ = gpu.capability >= 90 && cuda.version() >= 12030;
}

void Kernel::launch(unsigned ctas, const void* arguments, const Stream& stream,
                    LaunchOptions options) const {
  const Driver& cuda = driver();
  options.is_dependent &= may_be_dependent_;
  const DriverLaunch launch(ctas, threads_, shared_bytes_, stream.handle(), options);
  std::array parameters = {const_cast<void*>(arguments)};  // the driver only reads it
  cuda.check(cuda.cuLaunchKernelEx(launch.config(), reinterpret_cast<CUfunction>(kernel_),
                                   parameters.data(), nullptr),
             "launch a kernel");
}

void Kernel::launch_with_trailer(unsigned ctas, std::span<const std::byte> arguments,
                                 const Stream& stream, LaunchOptions options) const {
  constexpr std::size_t kLargestAlignment = 64;  // to which the parameter's size is rounded
  std::vector<std::byte> both(arguments.size() + trailer_.size() + kLargestAlignment);
  std::ranges::copy(trailer_, std::ranges::copy(arguments, both.begin()).out);
  launch(ctas, static_cast<const void*>(both.data()), stream, options);
}

int Kernel::resident_pairs(const Stream& stream) const {
  const Context& context = stream.context();
  static std::mutex mutex;
  static auto& counts = *new std::map<std::pair<const Context*, CUkernel>, int>;
  const std::pair key(&context, kernel_);
  const int most = stream.gpu().sm_count / 2;
  {
    const std::scoped_lock lock(mutex);
    if (const auto found = counts.find(key); found != counts.end())
      return std::min(found->second, most);
  }
  const int pairs = count_resident_pairs(context, kernel_, threads_, shared_bytes_);
  const std::scoped_lock lock(mutex);
  return std::min(counts[key] = pairs, most);
}

}  // namespace tileattn::runtime
