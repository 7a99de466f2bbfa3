// Two ways into the backward: on views that Python describes, or straight on a framework's tensors.
#include "api/backward.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <tuple>

#include "binding.hpp"
#include "call.hpp"
#include "core/validate/views.hpp"
#include "exchange.hpp"
#include "outputs.hpp"
#include "scalars.hpp"

namespace tileattn::python {
namespace {

using namespace nb::literals;

/// In the order of tileattn._ops.backward.Results and Gradients.
using Results = std::tuple<View, View, std::optional<View>, View, std::optional<View>>;
using Gradients = std::tuple<View, View, View, std::optional<View>, std::optional<View>>;

/// Also enters what the forward saved in the call's options.
BackwardTensors gather(Call& call, const Results& results, const Gradients& gradients) {
  const Inputs inputs = call.inputs();
  const auto& [out, lse, saved, d_out, d_lse] = results;
  if (saved) call.options().saved = bytes_of(&*saved);
  const auto& [d_q, d_k, d_v, d_bias, d_sinks] = gradients;
  return {inputs.q, inputs.k, inputs.v, out, lse, d_out, d_lse, d_q, d_k, d_v, d_bias, d_sinks};
}

std::int64_t workspace_floats_of_views(const nb::tuple& arguments, const Results& results,
                                       const Gradients& gradients) {
  Call call(arguments, nullptr);
  const Inputs inputs = call.inputs();
  const BackwardTensors tensors = gather(call, results, gradients);
  return floats_for(checked_workspace_bytes(
      check_backward({tensors, inputs.options, inputs.packing}), inputs.options));
}

void backward_of_views(const nb::tuple& arguments, const Results& results,
                       const Gradients& gradients, const View* workspace, std::uintptr_t stream) {
  Call call(arguments, nullptr);
  call.options().workspace = bytes_of(workspace);
  call.options().stream = to_pointer(stream);
  const Inputs inputs = call.inputs();
  const nb::gil_scoped_release unlocked;
  check_and_run_backward({gather(call, results, gradients), inputs.options, inputs.packing});
}

/// Nothing if one of the tensors must be copied or cannot be described.
std::optional<Results> describe_results(const Exchange& exchange, const nb::tuple& tensors) {
  const auto out = exchange.view_of(tensors[0]);
  const auto lse = exchange.view_of(tensors[1]);
  const auto d_out = exchange.view_of(tensors[3]);
  if (!out || !is_addressable(*out) || !d_out || !is_addressable(*d_out)) return std::nullopt;
  if (!lse || !is_aligned(*lse)) return std::nullopt;

  bool is_described = true;
  const auto optional = [&](nb::handle tensor) -> std::optional<View> {
    if (tensor.is_none()) return std::nullopt;
    const std::optional<View> view = exchange.view_of(tensor);
    is_described = is_described && view && is_aligned(*view);
    return view;
  };
  const Results results{*out, *lse, optional(tensors[2]), *d_out, optional(tensors[4])};
  return is_described ? std::optional(results) : std::nullopt;
}

/// The whole call, gradients and workspace included. Returns None if it must go through views.
nb::object backward_of_tensors(const Exchange& exchange, const nb::tuple& arguments,
                               const nb::tuple& result_tensors, bool wants_d_bias,
                               bool wants_d_sinks) {
  Call call(arguments, &exchange);
  if (!call.is_described()) return nb::none();
  const Inputs inputs = call.inputs();
  const Device device = check_inputs(inputs).device;
  if (!is_addressable(inputs.q) || !is_addressable(inputs.k) || !is_addressable(inputs.v)) {
    return nb::none();
  }
  const std::optional<Results> results = describe_results(exchange, result_tensors);
  if (!results) return nb::none();

  const nb::handle q = call[Argument::q];
  nb::list gradient_tensors;
  const auto gradient_of = [&](const ConstView& input) {
    const auto [tensor, view] = exchange.allocate(q, device, input.dtype, input.shape);
    gradient_tensors.append(tensor);
    return view;
  };
  const auto gradient_if = [&](bool is_wanted, const std::optional<ConstView>& input) {
    if (is_wanted && input) return std::optional(gradient_of(*input));
    gradient_tensors.append(nb::none());
    return std::optional<View>();
  };
  AttentionOptions& options = call.options();
  const Gradients gradients{gradient_of(inputs.q), gradient_of(inputs.k), gradient_of(inputs.v),
                            gradient_if(wants_d_bias, options.bias),
                            gradient_if(wants_d_sinks, options.sinks)};
  const BackwardTensors tensors = gather(call, *results, gradients);
  const BackwardCall backward{tensors, options, inputs.packing};
  BackwardProblem problem = check_backward(backward);

  const Workspace workspace(exchange, call, device, checked_workspace_bytes(problem, options));
  options.workspace = workspace.bytes;
  if (!workspace.bytes.empty()) check_backward_workspace(problem, backward, workspace.bytes.size());
  options.stream = exchange.current_stream(device);
  {
    const nb::gil_scoped_release unlocked;
    run_checked_backward(problem, options);
  }
  return nb::tuple(gradient_tensors);
}

}  // namespace

void bind_backward(nb::module_& module) {
  module.def("backward_workspace_floats", workspace_floats_of_views);
  module.def("backward", backward_of_views, "call"_a, "results"_a, "gradients"_a,
             "workspace"_a.none(), "stream"_a);
  module.def("backward_of_tensors", backward_of_tensors);
}

}  // namespace tileattn::python
