// Kernels without running them: which one a shape gets, what it costs, and compiling ahead.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.hpp"
#include "core/shape.hpp"
#include "cuda/configs/families.hpp"
#include "cuda/configs/selection.hpp"
#include "cuda/offline/inspection.hpp"
#include "tileattn/precompile.hpp"

namespace tileattn::python {
namespace {

using cuda::Cost;
using cuda::Inspection;
using cuda::Occupancy;
using runtime::Resources;

nb::tuple selection_for(const Shape& shape, const runtime::Gpu& gpu, nb::handle config) {
  const Problem problem = problem_of(shape);
  const cuda::Selection selection =
      cuda::select(cuda::class_of(problem), gpu, to_kernel_choice(config));
  cuda::require_runnable(selection.config, gpu);
  return nb::make_tuple(cuda::config_for(problem, selection), selection.origin);
}

nb::tuple fill_cache(const std::vector<std::string>& architectures,
                     const std::optional<std::filesystem::path>& folder, std::optional<DType> dtype,
                     const std::vector<int>& head_dims, std::optional<bool> causal,
                     const std::vector<Config>& configs, const std::vector<std::string>& features,
                     bool backward, nb::handle progress) {
  const auto report = [progress](int done, int total) {
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    progress(done, total);
  };
  Precompiled result;
  {
    const nb::gil_scoped_release unlocked;
    result = precompile(architectures,
                        {folder, dtype, head_dims, causal, configs, features, backward, report});
  }
  return nb::make_tuple(result.folder, result.kernels, result.compiled);
}

void bind_inspection(nb::module_& module) {
  nb::class_<Cost>(module, "Cost")
      .def_ro("threads", &Cost::threads)
      .def_ro("shared_bytes", &Cost::shared_bytes)
      .def_ro("ctas", &Cost::ctas)
      .def_ro("steps", &Cost::steps)
      .def_ro("gemm_flops", &Cost::gemm_flops)
      .def_ro("softmax_flops", &Cost::softmax_flops)
      .def_ro("bytes_moved", &Cost::bytes_moved)
      .def_prop_ro("arithmetic_intensity", &Cost::arithmetic_intensity);

  nb::class_<Resources>(module, "Resources")
      .def_ro("registers", &Resources::registers)
      .def_ro("spill_store_bytes", &Resources::spill_store_bytes)
      .def_ro("spill_load_bytes", &Resources::spill_load_bytes)
      .def_ro("stack_bytes", &Resources::stack_bytes)
      .def_ro("static_shared_bytes", &Resources::static_shared_bytes)
      .def_ro("notes", &Resources::notes);

  nb::class_<Occupancy>(module, "Occupancy")
      .def_ro("by_registers", &Occupancy::by_registers)
      .def_ro("by_shared_memory", &Occupancy::by_shared_memory)
      .def_ro("by_threads", &Occupancy::by_threads)
      .def_ro("by_blocks", &Occupancy::by_blocks)
      .def_prop_ro("ctas_per_sm", &Occupancy::ctas_per_sm);

  nb::class_<Inspection>(module, "Inspection")
      .def_ro("cost", &Inspection::cost)
      .def_ro("resources", &Inspection::resources)
      .def_ro("occupancy", &Inspection::occupancy)
      .def_prop_ro("compiler", [](const Inspection& kernel) { return kernel.cubin.compiler; })
      .def_prop_ro("cubin",
                   [](const Inspection& kernel) {
                     return nb::bytes(kernel.cubin.image.data(), kernel.cubin.image.size());
                   })
      .def("ptx", [](const Inspection& kernel, std::string_view architecture) {
        return runtime::compile_to_ptx(kernel.source, architecture);
      });

  module.def("inspect", cuda::inspect, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

void bind_kernels(nb::module_& module) {
  bind_inspection(module);
  module.def("selection_for", selection_for, nb::arg(), nb::arg(), nb::arg().none() = nb::none());
  module.def("precompile", fill_cache, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(),
             nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
}

}  // namespace tileattn::python
