// Memory as Python describes it, and the exchange that describes torch's tensors without Python.
#include <nanobind/stl/optional.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "binding.hpp"
#include "core/describe.hpp"
#include "core/views.hpp"
#include "exchange.hpp"

namespace tileattn::python {
namespace {

using namespace nb::literals;

Axes to_axes(const nb::tuple& values) {
  std::array<std::int64_t, Axes::kMaxRank> axes{};
  for (std::size_t axis = 0; axis < values.size(); ++axis) {
    axes.at(axis) = nb::cast<std::int64_t>(values[axis]);
  }
  return Axes(std::span(axes).first(values.size()));
}

void construct_view(View* view, const char* name, std::uintptr_t address, DType dtype,
                    const nb::tuple& shape, const nb::tuple& strides, std::optional<int> gpu) {
  if (shape.size() > Axes::kMaxRank) {
    refuse(Argument(name), " must have at most 4 axes, but its shape is ", nb::repr(shape).c_str());
  }
  new (view) View{to_pointer(address), dtype, to_axes(shape), to_axes(strides),
                  gpu ? Device::cuda(*gpu) : Device::cpu()};
}

bool runs_backwards(const View& view) {
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (stride_of(view, axis) < 0) return true;
  }
  return false;
}

/// Passes over what is no tensor.
bool fit_their_storage(const Exchange& exchange, const nb::dict& arguments) {
  for (const auto [name, argument] : arguments) {
    if (exchange.is_tensor(argument) && !exchange.fits_storage(argument)) return false;
  }
  return true;
}

}  // namespace

void bind_view(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (const DTypeInfo& info : kDTypes) dtypes.value(info.name, info.dtype);
  dtypes.def_prop_ro("framework_name", [](DType dtype) { return info_of(dtype).framework_name; });

  nb::class_<View>(module, "View")
      .def("__init__", construct_view, "name"_a, "address"_a, "dtype"_a, "shape"_a, "strides"_a,
           "gpu"_a.none())
      .def_prop_ro("aligned", [](const View& view) { return is_aligned(view); })
      .def_prop_ro("addressable", [](const View& view) { return is_addressable(view); })
      .def_prop_ro("on_gpu", [](const View& view) { return on_gpu(view); })
      .def_prop_ro("runs_backwards", runs_backwards);

  nb::class_<Exchange>(module, "Exchange")
      .def(nb::init<nb::handle, nb::handle, nb::object, nb::object>(), "capsule"_a, "torch"_a,
           "new_on_gpu"_a.none(), "current_gpu"_a.none())
      .def_static("understands", &Exchange::understands, "capsule"_a.none())
      .def("with_heads_first", &Exchange::with_heads_first)
      .def("is_in_a_mode", &Exchange::is_in_a_mode)
      .def("fit_their_storage", fit_their_storage);
}

}  // namespace tileattn::python
