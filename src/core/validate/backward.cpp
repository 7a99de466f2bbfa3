#include <array>
#include <span>
#include <string_view>

#include "core/describe.hpp"
#include "core/saved_layout.hpp"
#include "core/validate/attention.hpp"

namespace tileattn {
namespace {

Inputs inputs_of(const BackwardCall& call) {
  return {call.tensors.q, call.tensors.k, call.tensors.v, call.options, call.packing};
}

void check_tensor(Argument name, const ConstView& view, const Axes& shape, DType dtype,
                  Device device) {
  check_shape(name, view, shape);
  check_well_formed(name, view);
  check_dtype(name, view, dtype);
  check_same_device(name, view, device);
  require_aligned(name, view);
}

void check_gradient(Argument name, const ConstView& gradient, const ConstView& of) {
  check_tensor(name, gradient, of.shape, of.dtype, of.device);
}

void check_optional_gradient(Argument name, const std::optional<View>& gradient,
                             Argument option_name, const std::optional<ConstView>& option) {
  if (!gradient) return;
  if (!option) {
    refuse(name, " is given, but the options have no ", option_name, "; give both, or no ", name);
  }
  check_gradient(name, *gradient, *option);
}

void check_tensors(const Problem& problem, const BackwardCall& call) {
  const BackwardTensors& tensors = call.tensors;
  const Axes per_row = lse_shape(problem);
  check_tensor("out", tensors.out, out_shape(problem), problem.dtype, problem.device);
  check_tensor("lse", tensors.lse, per_row, DType::fp32, problem.device);
  check_gradient("d_out", tensors.d_out, tensors.out);
  if (tensors.d_lse) check_gradient("d_lse", *tensors.d_lse, tensors.lse);
  check_gradient("d_q", tensors.d_q, tensors.q);
  check_gradient("d_k", tensors.d_k, tensors.k);
  check_gradient("d_v", tensors.d_v, tensors.v);
  check_optional_gradient("d_bias", tensors.d_bias, "bias", call.options.bias);
  check_optional_gradient("d_sinks", tensors.d_sinks, "sinks", call.options.sinks);
}

void check_layouts(const Problem& problem, const BackwardTensors& tensors) {
  if (!problem.empty()) {
    require_addressable("q", tensors.q);
    require_addressable("k", tensors.k);
    require_addressable("v", tensors.v);
    require_addressable("out", tensors.out);
    require_addressable("d_out", tensors.d_out);
  }
  require_addressable("d_q", tensors.d_q);
  require_addressable("d_k", tensors.d_k);
  require_addressable("d_v", tensors.d_v);
}

struct Gradient {
  Argument name;
  const View* view;  ///< null if it is not wanted
};

std::array<Gradient, 5> gradients_of(const BackwardTensors& tensors) {
  return {{{"d_q", &tensors.d_q},
           {"d_k", &tensors.d_k},
           {"d_v", &tensors.d_v},
           {"d_bias", tensors.d_bias ? &*tensors.d_bias : nullptr},
           {"d_sinks", tensors.d_sinks ? &*tensors.d_sinks : nullptr}}};
}

/// Refuses a view that overlaps itself, anything that the call reads, or one of `others`.
void check_written(Argument name, const ConstView& view, const Problem& problem,
                   const BackwardCall& call, std::span<const Gradient> others) {
  const BackwardTensors& tensors = call.tensors;
  check_writable(name, view, inputs_of(call));
  check_apart(name, view, "out", tensors.out);
  check_apart(name, view, "lse", tensors.lse);
  check_apart(name, view, "d_out", tensors.d_out);
  if (tensors.d_lse) check_apart(name, view, "d_lse", *tensors.d_lse);
  if (const auto saved = used_saved(problem, call.options))
    check_apart(name, view, "saved", *saved);
  for (const Gradient& other : others) {
    if (other.view != nullptr) check_apart(name, view, other.name, *other.view);
  }
}

/// `others` are the other gradients.
void check_captured_gradients(const Problem& problem, const BackwardCall& call,
                              std::span<const Gradient> others) {
  const auto wanted = call.tensors.d_captured;
  const auto arrays = call.options.score_mod.arrays();
  if (!wanted.empty() && wanted.size() != arrays.size()) {
    refuse("d_captured"_arg, " has ", wanted.size(), " entries, but score_mod captures ",
           arrays.size(), " arrays");
  }
  for (std::size_t n = 0; n < wanted.size(); ++n) {
    const std::optional<View>& gradient = wanted[n];
    if (!gradient) continue;
    const std::string name = concat("d_captured[", n, "]");
    if (!is_floating_point(arrays[n].dtype))
      refuse_type(Argument(name), " is given, but that array has dtype ", arrays[n].dtype);
    check_tensor(name, *gradient, arrays[n].shape, DType::fp32, problem.device);
    require_contiguous(name, *gradient);
    check_written(name, *gradient, problem, call, others);
    for (const std::optional<View>& earlier : wanted.first(n)) {
      if (earlier) check_apart(name, *gradient, "another of d_captured", *earlier);
    }
  }
}

/// The view's last axis is number `last` of (batch, heads, seq_q, seq_k).
SummedGradient summed(const std::optional<View>& view, int last) {
  if (!view || view->empty()) return {};
  Axes strides{0, 0, 0, 0};
  const int rank = view->shape.rank();
  for (int axis = 0; axis < rank; ++axis) strides[last + 1 - rank + axis] = stride_of(*view, axis);
  return {view->data, view->dtype, strides[0], strides[1], strides[2], strides[3]};
}

/// A Problem holds the forward's results as writable, but the backward only reads them.
View as_result(const ConstView& view) {
  return {const_cast<void*>(view.data), view.dtype, view.shape, view.strides, view.device};
}

}  // namespace

BackwardProblem check_backward(const BackwardCall& call) {
  const BackwardTensors& tensors = call.tensors;
  if (tensors.k.dtype == DType::e4m3) {
    refuse_type("k"_arg, " has dtype e4m3, which is for inference only and has no backward");
  }
  if (call.options.key_indices)
    refuse("key_indices"_arg, " is given, but it is for inference only and has no backward");
  BackwardProblem problem{check_inputs(inputs_of(call))};
  check_tensors(problem, call);
  const auto gradients = gradients_of(tensors);
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const auto [name, view] = gradients[i];
    if (view != nullptr) check_written(name, *view, problem, call, std::span(gradients).first(i));
  }
  check_captured_gradients(problem, call, gradients);
  check_layouts(problem, tensors);

  problem.out = rows_of(as_result(tensors.out));
  problem.lse = lse_rows<float>(as_result(tensors.lse));
  if (!call.options.saved.empty()) adopt_saved(problem, call.options.saved.data());
  problem.d_out = rows_of(tensors.d_out);
  if (tensors.d_lse) problem.d_lse = lse_rows<const float>(*tensors.d_lse);
  problem.d_q = rows_of(tensors.d_q);
  problem.d_k = rows_of(tensors.d_k);
  problem.d_v = rows_of(tensors.d_v);
  problem.d_bias = summed(tensors.d_bias, /*last=*/3);
  problem.d_sinks = summed(tensors.d_sinks, /*last=*/1);
  problem.d_captured = tensors.d_captured;
  problem.deterministic = call.options.deterministic;
  return problem;
}

void check_backward_workspace(BackwardProblem& problem, const BackwardCall& call,
                              std::size_t bytes) {
  if (bytes == 0) return;
  const std::span<std::byte> workspace = call.options.workspace;
  const ConstView used = used_memory("workspace", workspace, bytes, "backward_workspace_bytes()");
  check_written("workspace", used, problem, call, gradients_of(call.tensors));
  for (const std::optional<View>& gradient : call.tensors.d_captured) {
    if (gradient) check_apart("workspace", used, "d_captured", *gradient);
  }
  problem.workspace = workspace.data();
}

}  // namespace tileattn
