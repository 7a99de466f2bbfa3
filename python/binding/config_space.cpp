#include "tileattn/config_space.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.hpp"
#include "cuda/configs/ampere_space.hpp"

namespace tileattn::python {

void bind_config_space(nb::module_& module) {
  nb::enum_<Space>(module, "Space")
      .value("classic", Space::classic)
      .value("full", Space::full)
      .value("ladder", Space::ladder)
      .value("hopper", Space::hopper);
  module.def("configs", configs, nb::arg(), nb::arg().none(), nb::arg());
  module.def("ladder_labels",
             [] { return std::vector(cuda::kLadderLabels.begin(), cuda::kLadderLabels.end()); });
}

}  // namespace tileattn::python
