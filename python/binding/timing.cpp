// The tuner's way of timing and of counting work, for the benchmark.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <vector>

#include "binding.hpp"
#include "core/validate/attention.hpp"
#include "runtime/graph.hpp"
#include "util/fair_timing.hpp"

namespace tileattn::python {
namespace {

void construct_graph(runtime::Graph* graph, int gpu, const nb::callable& queue_work) {
  new (graph) runtime::Graph(runtime::gpu(gpu), [&](void* stream) {
    queue_work(reinterpret_cast<std::uintptr_t>(stream));
  });
}

std::vector<double> time_fairly(const nb::list& contenders) {
  std::vector<Burst> bursts;
  for (const nb::handle contender : contenders) {
    bursts.emplace_back([contender](int runs) {
      const nb::gil_scoped_acquire locked;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      return nb::cast<double>(contender(runs));
    });
  }
  const nb::gil_scoped_release unlocked;
  return median_seconds(bursts);
}

}  // namespace

void bind_timing(nb::module_& module) {
  nb::class_<runtime::Graph>(module, "Graph")
      .def("__init__", construct_graph)
      .def("seconds", &runtime::Graph::seconds, nb::call_guard<nb::gil_scoped_release>());
  module.def("median_seconds", time_fairly);
  module.def("visible_pairs", visible_pairs, nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none());
}

}  // namespace tileattn::python
