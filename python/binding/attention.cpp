// Two ways into attention: on views that Python describes, or straight on a framework's tensors.
#include "api/attention.hpp"

#include <cstdint>
#include <optional>

#include "binding.hpp"
#include "call.hpp"
#include "core/saved_layout.hpp"
#include "core/validate/attention.hpp"
#include "cuda/plan.hpp"
#include "exchange.hpp"
#include "outputs.hpp"
#include "scalars.hpp"

namespace tileattn::python {
namespace {

using namespace nb::literals;

/// What Python must know to prepare a call.
struct Plan {
  double scale;
  std::int64_t workspace_floats;
  std::int64_t saved_floats;
  bool needs_forward_strides;  // TMA takes no negative stride
};

/// Refuses what no copy could mend.
Plan plan(const nb::tuple& arguments) {
  const Call call(arguments, nullptr);
  const Inputs inputs = call.inputs();
  Problem problem = check_inputs(inputs);
  if (const std::optional<View>& out = call.given_out()) check_outputs(problem, inputs, *out);
  return {
      .scale = problem.scale,
      .workspace_floats = floats_for(checked_attention_workspace_bytes(problem, inputs.options)),
      .saved_floats = floats_for(SavedLayout(problem).bytes()),
      .needs_forward_strides =
          on_gpu(inputs.q) &&
          cuda::user_preferences(inputs.options.config).family() == Family::hopper};
}

void attend_views(const nb::tuple& arguments, const View* saved, const View& out, const View* lse,
                  const View* workspace, std::uintptr_t stream) {
  Call call(arguments, nullptr);
  if (lse != nullptr) call.options().lse = *lse;
  call.options().saved = bytes_of(saved);
  call.options().workspace = bytes_of(workspace);
  call.options().stream = to_pointer(stream);
  const nb::gil_scoped_release unlocked;
  check_and_run(call.inputs(), out);
}

/// The whole call, outputs included. Returns None, having written nothing, if a tensor must be
/// copied or cannot be described: the caller then takes the way through views.
nb::object attend_tensors(const Exchange& exchange, const nb::tuple& arguments) {
  Call call(arguments, &exchange);
  if (!call.is_described()) return nb::none();
  const Inputs inputs = call.inputs();
  Problem problem = check_inputs(inputs);
  if (!is_addressable(inputs.q) || !is_addressable(inputs.k) || !is_addressable(inputs.v)) {
    return nb::none();
  }

  AttentionOptions& options = call.options();
  options.stream = exchange.current_stream(problem.device);
  std::optional<Outputs> outputs = Outputs::prepare(exchange, call, inputs, options, problem);
  if (!outputs) return nb::none();
  const Workspace workspace(exchange, call, problem.device,
                            checked_attention_workspace_bytes(problem, options, options.stream));
  problem.workspace = workspace.bytes.data();
  {
    const nb::gil_scoped_release unlocked;
    run_checked(problem, options);
  }
  return outputs->finish(exchange);
}

nb::object attend_outside_modes(const Exchange& exchange, const nb::tuple& arguments) {
  return exchange.is_in_a_mode() ? nb::none() : attend_tensors(exchange, arguments);
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def_ro("scale", &Plan::scale)
      .def_ro("workspace_floats", &Plan::workspace_floats)
      .def_ro("saved_floats", &Plan::saved_floats)
      .def_ro("needs_forward_strides", &Plan::needs_forward_strides);
  module.def("plan", plan);
  module.def("attention", attend_views, "call"_a, "saved"_a.none(), "out"_a, "lse"_a.none(),
             "workspace"_a.none(), "stream"_a);

  nb::class_<Exchange>(module, "Exchange")
      .def(nb::init<nb::handle, nb::handle, nb::object, nb::object>(), "capsule"_a, "torch"_a,
           "new_on_gpu"_a.none(), "current_gpu"_a.none())
      .def_static("understands", &Exchange::understands, "capsule"_a.none())
      .def("attention", attend_tensors)
      .def("attention_outside_modes", attend_outside_modes);
}

}  // namespace tileattn::python
