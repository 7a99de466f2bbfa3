#include "probe.hpp"

#include <algorithm>
#include <cstdint>

#include "device/shared/tensor.hpp"
#include "runtime/kernel.hpp"
#include "runtime/memory.hpp"
#include "util/text.hpp"

namespace tileattn::conformance {
namespace {

/// Laid out like `Probe::Arguments` in the kernel's text.
struct Arguments {
  device::TensorMap map;
  std::uintptr_t in;
  std::uintptr_t out;
  int out_count;
};

constexpr std::string_view kBeforeBody = R"(
struct Probe {
  struct Arguments {
    TensorMap map;
    const In* in;
    Out* out;
    int out_count;
  };
  static constexpr int kThreads = kBlockSize;
  static constexpr int kCtasPerSm = 1;

  static __forceinline__ void run(const Arguments& arguments) {
    [[maybe_unused]] const auto& [map, in, out, out_count] = arguments;
    [[maybe_unused]] const char* const in_bytes = reinterpret_cast<const char*>(in);
    [[maybe_unused]] char* const out_bytes = reinterpret_cast<char*>(out);
    [[maybe_unused]] const int thread = ptx::thread_index();
)";

std::string include_all_primitives() {
  std::string lines;
  for (const runtime::EmbeddedSource& header : primitive_headers()) {
    lines += concat("#include \"", header.name, "\"\n");
  }
  return lines;
}

std::vector<const UntypedProbe*>& registry() {
  static std::vector<const UntypedProbe*> probes;
  return probes;
}

}  // namespace

std::vector<runtime::EmbeddedSource> primitive_headers() {
  std::vector<runtime::EmbeddedSource> headers;
  for (const runtime::EmbeddedSource& header : runtime::embedded_sources()) {
    const bool has_primitives =
        std::string_view(header.text).find("__forceinline__") != std::string_view::npos;
    if (std::string_view(header.name).starts_with("device/ptx/") && has_primitives) {
      headers.push_back(header);
    }
  }
  return headers;
}

UntypedProbe::UntypedProbe(std::string_view name, Launch launch, std::string_view body,
                           std::string_view in_type, std::string_view out_type)
    : launch_(launch), body_(body) {
  source_.name = concat("probe_", name);
  source_.text = include_all_primitives() + "using namespace tileattn::device;\n";
  source_.text += concat("using In = ", in_type, ";\nusing Out = ", out_type, ";\n");
  source_.text += concat("constexpr int kBlockSize = ", launch.threads, ";\n");
  source_.text += concat(kBeforeBody, body, "\n  }\n};\n");
  source_.text += concat("TILEATTN_KERNEL(", source_.name, ", Probe)\n");
  registry().push_back(this);
}

std::span<const UntypedProbe* const> UntypedProbe::all() { return registry(); }

bool UntypedProbe::fits_the_gpu() const {
  return !needs_hopper() || runtime::gpu(0).capability == 90;
}

void UntypedProbe::run_on_gpu(std::span<const std::byte> in, std::span<std::byte> out) const {
  const runtime::Gpu& gpu = runtime::gpu(0);
  const runtime::Kernel kernel(gpu, source_, launch_.threads, launch_.shared_bytes);

  runtime::DeviceBuffer device_in(gpu, in.size());
  runtime::DeviceBuffer device_out(gpu, out.size());
  std::ranges::fill(out, static_cast<std::byte>(kUnwritten & 0xff));
  device_in.upload(in);
  device_out.upload(out);

  const runtime::Stream stream(gpu.index);
  Arguments arguments{
      {}, device_in.address(), device_out.address(), static_cast<int>(out.size() / sizeof(u32))};
  if (auto tensor = launch_.tensor) {
    tensor->data = reinterpret_cast<const void*>(device_in.address());
    runtime::encode_tensor_map(&arguments.map, *tensor);
  }
  for (int time = 0; time < launch_.times; ++time) {
    kernel.launch(launch_.blocks, &arguments, stream, launch_.options);
  }
  runtime::synchronize(gpu);
  device_out.download(out);
}

}  // namespace tileattn::conformance
