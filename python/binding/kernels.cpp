// Kernels without running them: which ones a shape gets, what they cost, and compiling ahead.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.hpp"
#include "core/validate/attention.hpp"
#include "cuda/backend.hpp"
#include "cuda/families.hpp"
#include "cuda/plan.hpp"
#include "cuda/sm80/family.hpp"
#include "cuda/tools/inspection.hpp"
#include "cuda/tools/typical_shapes.hpp"
#include "tileattn/precompile.hpp"
#include "util/text.hpp"

namespace tileattn::python {
namespace {

using namespace nb::literals;
using cuda::Cost;
using cuda::Inspection;
using cuda::Occupancy;
using runtime::Resources;

cuda::Plan plan_for(const Shape& sizes, const runtime::Gpu& gpu, nb::handle config,
                    std::string_view features, bool backward) {
  cuda::ProblemShape shape = cuda::shape_of(problem_of(sizes));
  shape.has_workspace = shape.has_aligned_pages = true;
  if (!features.empty()) shape = cuda::with_features(shape, features);
  if (shape.packed()) {
    shape.max_seqlen_q = std::exchange(shape.seq_q, shape.seq_q * shape.batch);
    shape.max_seqlen_k = shape.seq_k;
    if (!shape.features.paged) shape.seq_k *= shape.batch;
  }
  if (backward && shape.features.paged) refuse("a paged call has no backward pass");
  if (backward && shape.has_fp8_keys()) refuse("FP8 has no backward pass");
  if (backward && shape.features.sparse) refuse("key_indices has no backward pass");
  // Keys are wider than any value only in latent attention.
  shape.is_latent = shape.dim > device::kLargestValueDim && shape.may_be_latent();
  const auto plan =
      cuda::plan(backward ? cuda::backward_of(shape) : shape, gpu, to_kernel_choice(config));
  if (plan->config) cuda::require_runnable(*plan->config, gpu);
  return *plan;
}

std::vector<std::string> kernel_names(const cuda::Plan& plan) {
  std::vector<std::string> names;
  names.reserve(plan.launches.size());
  for (const cuda::Launch& launch : plan.launches) names.push_back(launch.kernel.name());
  return names;
}

void bind_plans(nb::module_& module) {
  using std::int64_t;
  nb::class_<Shape>(module, "Shape")
      .def("__init__",
           [](Shape* shape, nb::handle dtype, int64_t batch, int64_t seq_q, int64_t seq_k,
              int64_t heads, int64_t kv_heads, int64_t dim, bool causal) {
             new (shape) Shape{to_dtype(dtype), batch, seq_q, seq_k, heads, kv_heads, dim, causal};
             problem_of(*shape);
           })
      .def_prop_ro("d_head",
                   [](const Shape& shape) { return cuda::shape_of(problem_of(shape)).d_head(); })
      .def_prop_ro("flops", [](const Shape& shape) { return useful_flops(problem_of(shape)); });

  nb::class_<cuda::Plan>(module, "KernelPlan")
      .def_prop_ro("kernels", kernel_names)
      .def_prop_ro("config", [](const cuda::Plan& plan) { return plan.config; })
      .def_ro("origin", &cuda::Plan::origin);
  module.def("plan_for", plan_for, "shape"_a, "gpu"_a, "config"_a.none() = nb::none(),
             "features"_a = "", "backward"_a = false);
  module.def("logged_plans", [](nb::handle function) {
    std::vector<cuda::Plan> plans;
    for (const auto& call : cuda::logged_calls([&] { function(); })) plans.push_back(call.plan);
    return plans;
  });
}

void bind_spaces(nb::module_& module) {
  nb::enum_<Space>(module, "Space")
      .value("classic", Space::classic)
      .value("full", Space::full)
      .value("ladder", Space::ladder)
      .value("hopper", Space::hopper);
  module.def("configs", configs, nb::arg(), nb::arg().none(), nb::arg());
  using cuda::sm80::kLadderLabels;
  module.def("ladder_labels",
             [] { return std::vector(kLadderLabels.begin(), kLadderLabels.end()); });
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
  bind_plans(module);
  bind_spaces(module);
  module.def("precompile", fill_cache, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(),
             nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  module.def("warm_up", [](nb::handle examples) {
    const nb::gil_scoped_release unlocked;
    return warm_up([examples] {
      const nb::gil_scoped_acquire locked;
      examples();
    });
  });
}

}  // namespace tileattn::python
