// What the machine offers: its CPU, its GPUs and their memory.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cstddef>
#include <span>
#include <string>

#include "binding.hpp"
#include "cpu/dispatch.hpp"
#include "cuda/tools/known_gpus.hpp"
#include "cuda/tools/reachable_kernels.hpp"
#include "runtime/compiler.hpp"
#include "runtime/cubin_cache.hpp"
#include "runtime/gpu.hpp"
#include "runtime/memory.hpp"
#include "tileattn/reserved_sms.hpp"

namespace tileattn::python {
namespace {

using runtime::DeviceBuffer;
using runtime::Gpu;

nb::tuple cache_usage() {
  const auto folder = runtime::required_cache_folder();
  const runtime::CacheUsage usage = runtime::usage_of(folder);
  return nb::make_tuple(to_text(folder.native()), usage.entries, usage.bytes,
                        runtime::obstacle_to_caching(folder));
}

void construct_buffer(DeviceBuffer* buffer, int gpu, std::size_t size) {
  new (buffer) DeviceBuffer(runtime::gpu(gpu), size);
}

void upload(DeviceBuffer& buffer, const nb::bytes& source) {
  const auto bytes = std::as_bytes(std::span(source.c_str(), source.size()));
  const nb::gil_scoped_release unlocked;
  buffer.upload(bytes);
}

nb::bytearray download(const DeviceBuffer& buffer) {
  nb::bytearray destination;
  destination.resize(buffer.size());
  const std::span bytes(static_cast<std::byte*>(destination.data()), buffer.size());
  {
    const nb::gil_scoped_release unlocked;
    buffer.download(bytes);
  }
  return destination;
}

void synchronize(int gpu) {
  const nb::gil_scoped_release unlocked;
  runtime::synchronize(runtime::gpu(gpu));
}

}  // namespace

void bind_machine(nb::module_& module) {
  module.def("cpu_instruction_set", [] { return cpu::instruction_set().name; });
  module.def("cpu_thread_count", cpu::thread_count);
  module.def("gpu_count", runtime::gpu_count);
  module.def("add_nvrtc_search_folder", [](const nb::bytes& path) {
    runtime::add_nvrtc_search_folder(std::string(path.c_str(), path.size()));
  });
  module.def("describe_driver", [] { return to_text(runtime::describe_driver()); });
  module.def("describe_compiler", [](std::string_view architecture) {
    return to_text(runtime::describe_compiler(architecture));
  });
  module.def("cache_usage", cache_usage);

  nb::class_<Gpu>(module, "Gpu")
      .def_static("present", runtime::gpu, nb::rv_policy::copy)
      .def_static("known", cuda::known_gpu, nb::rv_policy::copy)
      .def_ro("name", &Gpu::name)
      .def_ro("sm_count", &Gpu::sm_count)
      .def_ro("shared_bytes_per_cta", &Gpu::shared_bytes_per_cta)
      .def_ro("l2_bytes", &Gpu::l2_bytes)
      .def_prop_ro("widest_head", cuda::widest_head_on)
      .def_prop_ro("architecture",
                   [](const Gpu& gpu) { return runtime::architecture_of(gpu.capability); });

  nb::class_<ReservedSms>(module, "ReservedSms").def(nb::init<int>());

  module.def("synchronize", synchronize);
  nb::class_<DeviceBuffer>(module, "DeviceBuffer")
      .def("__init__", construct_buffer)
      .def_prop_ro("address", &DeviceBuffer::address)
      .def("upload", upload)
      .def("download", download);
}

}  // namespace tileattn::python
