// Two ways into attention: on views that Python describes, or straight on a framework's tensors.
#include "api/attention.hpp"

#include <nanobind/stl/optional.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <tuple>

#include "binding.hpp"
#include "core/text.hpp"
#include "core/validate.hpp"
#include "exchange.hpp"

namespace tileattn::python {
namespace {

using namespace nb::literals;

void* to_pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

Axes to_axes(const nb::tuple& values) {
  std::array<std::int64_t, Axes::kMaxRank> axes{};
  for (std::size_t axis = 0; axis < values.size(); ++axis) {
    axes.at(axis) = nb::cast<std::int64_t>(values[axis]);
  }
  return Axes(std::span(axes).first(values.size()));
}

void construct_view(View* view, const char* name, std::uintptr_t address, DType dtype,
                    const nb::tuple& shape, const nb::tuple& strides, std::optional<int> card) {
  if (shape.size() > Axes::kMaxRank) {
    refuse(name, " must have the 4 axes (batch, seq, heads, dim), but its shape is ",
           nb::repr(shape).c_str());
  }
  new (view) View{to_pointer(address), dtype, to_axes(shape), to_axes(strides),
                  card ? Device::cuda(*card) : Device::cpu()};
}

AttentionOptions to_options(bool causal, std::optional<double> scale, nb::handle config) {
  return {.causal = causal, .scale = scale, .config = to_kernel_choice(config)};
}

/// Refuses what no copy could mend. Returns the scale that the call uses.
double check(const View& q, const View& k, const View& v, const View* out, bool causal,
             std::optional<double> scale, nb::handle config) {
  const AttentionOptions options = to_options(causal, scale, config);
  Problem problem = check_inputs(q, k, v, options);
  if (out != nullptr) check_outputs(problem, q, k, v, *out, options);
  return problem.scale;
}

void attend_views(const View& q, const View& k, const View& v, const View& out, const View* lse,
                  bool causal, double scale, nb::handle config, std::uintptr_t stream) {
  AttentionOptions options = to_options(causal, scale, config);
  if (lse != nullptr) options.lse = *lse;
  options.stream = to_pointer(stream);
  const nb::gil_scoped_release unlocked;
  attention(q, k, v, out, options);
}

/// The whole call, outputs included. Returns None, having written nothing, if a tensor must be
/// copied or cannot be described: the caller then takes the way through views.
nb::object attend_tensors(const Exchange& exchange, nb::handle q_tensor, nb::handle k_tensor,
                          nb::handle v_tensor, bool causal, std::optional<double> scale,
                          bool return_lse, nb::object out_tensor, nb::handle config) {
  const auto q = exchange.view_of(q_tensor);
  const auto k = exchange.view_of(k_tensor);
  const auto v = exchange.view_of(v_tensor);
  if (!q || !k || !v) return nb::none();

  AttentionOptions options = to_options(causal, scale, config);
  Problem problem = check_inputs(*q, *k, *v, options);
  if (!is_addressable(*q) || !is_addressable(*k) || !is_addressable(*v)) return nb::none();

  std::optional<View> out;
  if (out_tensor.is_none()) {
    const Axes shape{problem.batch, problem.seq_q, problem.heads, problem.dim_v};
    std::tie(out_tensor, out) = exchange.allocate(q_tensor, q->device, q->dtype, shape);
  } else {
    out = exchange.view_of(out_tensor);
  }
  if (!out || out->shape.rank() != 4 || !is_addressable(*out)) return nb::none();

  nb::object lse_tensor;
  if (return_lse) {
    const Axes shape{problem.batch, problem.heads, problem.seq_q};
    std::tie(lse_tensor, options.lse) = exchange.allocate(q_tensor, q->device, DType::fp32, shape);
  }

  check_outputs(problem, *q, *k, *v, *out, options);
  options.stream = exchange.current_stream(problem.device);
  {
    const nb::gil_scoped_release unlocked;
    run_checked(problem, options);
  }
  if (return_lse) return nb::make_tuple(out_tensor, lse_tensor);
  return out_tensor;
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("fp16", DType::fp16)
      .value("bf16", DType::bf16)
      .value("fp32", DType::fp32);

  nb::class_<View>(module, "View")
      .def("__init__", construct_view, "name"_a, "address"_a, "dtype"_a, "shape"_a, "strides"_a,
           "card"_a.none())
      .def_prop_ro("addressable", [](const View& view) { return is_addressable(view); })
      .def_prop_ro("on_gpu",
                   [](const View& view) { return view.device.kind == Device::Kind::cuda; });

  module.def("check", check, "q"_a, "k"_a, "v"_a, "out"_a.none(), "causal"_a, "scale"_a.none(),
             "config"_a.none());
  module.def("attention", attend_views, "q"_a, "k"_a, "v"_a, "out"_a, "lse"_a.none(), "causal"_a,
             "scale"_a, "config"_a.none(), "stream"_a);

  nb::class_<Exchange>(module, "Exchange")
      .def(nb::init<nb::handle, nb::object, nb::object, nb::object, nb::object>(), "capsule"_a,
           "tensor_type"_a, "fp32"_a, "new_on_card"_a.none(), "current_card"_a.none())
      .def_static("understands", &Exchange::understands, "capsule"_a.none())
      .def("attention", attend_tensors, "q"_a, "k"_a.none(), "v"_a.none(), "causal"_a,
           "scale"_a.none(), "return_lse"_a, "out"_a.none(), "config"_a.none());
}

}  // namespace tileattn::python
