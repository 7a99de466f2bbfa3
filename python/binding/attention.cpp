// The kernels' entry points. Each has two ways in: on views that Python describes, or straight on
// torch's tensors. The second makes the whole call, outputs included. It returns None, having
// written nothing, if a tensor must be copied or cannot be described: Python then takes the first.
#include "api/attention.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "binding.hpp"
#include "call.hpp"
#include "core/saved_layout.hpp"
#include "cuda/plan.hpp"
#include "exchange.hpp"

namespace tileattn::python {
namespace {

using namespace nb::literals;

/// Raw memory is allocated in words of 32 bits.
std::int64_t floats_for(std::size_t bytes) {
  return static_cast<std::int64_t>((bytes + sizeof(float) - 1) / sizeof(float));
}

/// Empty for null.
std::span<std::byte> bytes_of(const View* floats) {
  if (floats == nullptr) return {};
  return {static_cast<std::byte*>(floats->data), floats->shape[0] * sizeof(float)};
}

/// Raw memory from torch, as int32. A workspace may be freed once the call is queued, since torch
/// reuses memory only in stream order.
std::pair<nb::object, std::span<std::byte>> allocate_bytes(const Exchange& exchange,
                                                           const Call& call, std::size_t bytes) {
  const auto [tensor, floats] =
      exchange.allocate(call.q_array, call.inputs().q.device, DType::int32, {floats_for(bytes)});
  return {tensor, bytes_of(&floats)};
}

bool are_addressable(const Inputs& inputs) {
  return is_addressable(inputs.q) && is_addressable(inputs.k) && is_addressable(inputs.v);
}

// The forward

/// What Python must know to stage a call.
struct Requirements {
  double scale;
  std::int64_t workspace_floats;
  std::int64_t saved_floats;
  bool needs_forward_strides;         // TMA takes no negative stride
  std::vector<std::size_t> captured;  // the places in score_mod's trace of the arrays that it reads
};

/// Refuses what no copy could mend.
Requirements requirements_of(const nb::tuple& fields, bool saves) {
  const Call call(fields, nullptr);
  const Inputs inputs = call.inputs();
  Problem problem = check_inputs(inputs);
  problem.saves = saves;
  if (call.out) check_outputs(problem, inputs, *call.out);
  return {.scale = problem.scale,
          .workspace_floats = floats_for(workspace_bytes(problem, call.options)),
          .saved_floats = floats_for(SavedLayout(problem).bytes()),
          .needs_forward_strides =
              on_gpu(inputs.q) &&
              cuda::user_preferences(call.options.config).family() == Family::hopper,
          .captured =
              call.score_trace ? call.score_trace->places_of_arrays() : std::vector<std::size_t>()};
}

void attend_views(const nb::tuple& fields, const View* saved, const View& out, const View* lse,
                  const View* max_scores, const View* workspace, std::uintptr_t stream) {
  Call call(fields, nullptr);
  if (lse != nullptr) call.options.lse = *lse;
  if (max_scores != nullptr) call.options.max_scores = *max_scores;
  call.options.saved = bytes_of(saved);
  call.options.workspace = bytes_of(workspace);
  call.options.stream = to_pointer(stream);
  const nb::gil_scoped_release unlocked;
  check_and_run(call.inputs(), out);
}

/// If it `saves`, it returns the output, the LSE and what the backward needs. The largest scores
/// come last.
nb::object attend_tensors(const Exchange& exchange, Call& call, bool saves) {
  if (!call.is_described()) return nb::none();
  const Inputs inputs = call.inputs();
  Problem problem = check_inputs(inputs);
  if (!are_addressable(inputs)) return nb::none();

  const auto allocate = [&](DType dtype, const Axes& shape) {
    return exchange.allocate(call.q_array, problem.device, dtype, shape);
  };
  AttentionOptions& options = call.options;
  options.stream = exchange.current_stream(problem.device);
  auto [out, out_view] = call.out ? std::pair(nb::borrow(call.out_array), *call.out)
                                  : allocate(problem.dtype, out_shape(problem));
  if (!is_addressable(out_view) || (call.out && !exchange.is_writable(out))) return nb::none();
  nb::object lse, max_scores, saved, workspace;
  if (call.returns_lse || saves) {
    std::tie(lse, options.lse) = allocate(DType::fp32, lse_shape(problem));
  }
  if (call.returns_max_scores) {
    std::tie(max_scores, options.max_scores) = allocate(DType::fp32, lse_shape(problem));
  }
  if (saves) {
    std::tie(saved, options.saved) = allocate_bytes(exchange, call, SavedLayout(problem).bytes());
  }
  if (call.out) {
    check_outputs(problem, inputs, out_view);
  } else {
    adopt_outputs(problem, options, out_view);
  }
  if (const std::size_t bytes = workspace_bytes(problem, options)) {
    std::tie(workspace, options.workspace) = allocate_bytes(exchange, call, bytes);
    problem.workspace = options.workspace.data();
    problem.workspace_bytes = bytes;
  }
  {
    const nb::gil_scoped_release unlocked;
    run_checked(problem, options, inputs.paging);
  }
  if (call.out) exchange.note_write(out);
  const auto results = [&](const auto&... others) -> nb::object {
    if (call.returns_max_scores) return nb::make_tuple(others..., max_scores);
    return nb::make_tuple(others...);
  };
  if (saves) return results(out, lse, saved);
  if (call.returns_lse) return results(out, lse);
  return call.returns_max_scores ? results(out) : out;
}

nb::object attend_below_autograd(const Exchange& exchange, const nb::tuple& fields, bool saves) {
  Call call(fields, &exchange);
  return attend_tensors(exchange, call, saves);
}

nb::object attend_outside_modes(const Signature& signature, const Exchange& exchange,
                                const nb::tuple& values) {
  if (exchange.is_in_a_mode()) return nb::none();
  Call call(values, &exchange, signature);
  return attend_tensors(exchange, call, /*saves=*/false);
}

// The backward

/// In the order of tileattn._ops.call.Results and Gradients, but d_captured in the function's.
using Results = std::tuple<View, View, std::optional<View>, View, std::optional<View>>;
using Gradients = std::tuple<View, View, View, std::optional<View>, std::optional<View>,
                             std::vector<std::optional<View>>>;

/// Also enters what the forward saved in the call's options.
BackwardTensors gather(Call& call, const Results& results, const Gradients& gradients) {
  const Inputs inputs = call.inputs();
  const auto& [out, lse, saved, d_out, d_lse] = results;
  if (saved) call.options.saved = bytes_of(&*saved);
  const auto& [d_q, d_k, d_v, d_bias, d_sinks, d_captured] = gradients;
  return {inputs.q, inputs.k, inputs.v, out,    lse,     d_out,     d_lse,
          d_q,      d_k,      d_v,      d_bias, d_sinks, d_captured};
}

std::int64_t backward_workspace_floats(const nb::tuple& fields, const Results& results,
                                       const Gradients& gradients) {
  Call call(fields, nullptr);
  const BackwardTensors tensors = gather(call, results, gradients);
  const BackwardProblem problem = check_backward({tensors, call.options, call.inputs().packing});
  return floats_for(workspace_bytes(problem, call.options));
}

void backward_of_views(const nb::tuple& fields, const Results& results, const Gradients& gradients,
                       const View* workspace, std::uintptr_t stream) {
  Call call(fields, nullptr);
  call.options.workspace = bytes_of(workspace);
  call.options.stream = to_pointer(stream);
  const nb::gil_scoped_release unlocked;
  check_and_run({gather(call, results, gradients), call.options, call.inputs().packing});
}

nb::object backward_of_tensors(const Exchange& exchange, const nb::tuple& fields,
                               const nb::tuple& result_tensors, bool wants_d_bias,
                               bool wants_d_sinks) {
  Call call(fields, &exchange);
  const auto result = [&](int index) { return call.read_optional(result_tensors[index]); };
  const View out = call.read(result_tensors[0]);
  const View d_out = call.read(result_tensors[3]);
  const Results results{out, call.read(result_tensors[1]), result(2), d_out, result(4)};
  if (!call.is_described()) return nb::none();
  const Inputs inputs = call.inputs();
  const Device device = check_inputs(inputs).device;
  if (!are_addressable(inputs) || !is_addressable(out) || !is_addressable(d_out)) return nb::none();

  nb::list gradient_tensors;
  const auto gradient_of = [&](const ConstView& input) {
    const auto [tensor, view] = exchange.allocate(call.q_array, device, input.dtype, input.shape);
    gradient_tensors.append(tensor);
    return view;
  };
  const auto gradient_if = [&](bool is_wanted, const std::optional<ConstView>& input) {
    if (is_wanted && input) return std::optional(gradient_of(*input));
    gradient_tensors.append(nb::none());
    return std::optional<View>();
  };
  AttentionOptions& options = call.options;
  const Gradients gradients{gradient_of(inputs.q),
                            gradient_of(inputs.k),
                            gradient_of(inputs.v),
                            gradient_if(wants_d_bias, options.bias),
                            gradient_if(wants_d_sinks, options.sinks),
                            {}};
  const BackwardTensors tensors = gather(call, results, gradients);
  BackwardProblem problem = check_backward({tensors, options, inputs.packing});

  options.stream = exchange.current_stream(device);
  nb::object workspace;
  if (const std::size_t bytes = workspace_bytes(problem, options)) {
    std::tie(workspace, options.workspace) = allocate_bytes(exchange, call, bytes);
    problem.workspace = options.workspace.data();
  }
  {
    const nb::gil_scoped_release unlocked;
    run_checked(problem, options);
  }
  return nb::tuple(gradient_tensors);
}

// Appending to a cache

struct Append : ViewReader {
  /// From the fields of a tileattn._ops.call.Append.
  Append(const nb::tuple& fields, const Exchange* exchange)
      : ViewReader(exchange),
        k_cache(read(fields[0])),
        v_cache(read_optional(fields[1])),
        k(read(fields[2])),
        v(v_cache ? read(fields[3]) : k),
        paging{.seqlens_k = {},
               .page_table = read_optional(fields[8]),
               .cu_seqlens = read_optional(fields[9]),
               .check = fields[10].is(Py_True)},
        slots(read_optional(fields[11])) {
    if (!slots) paging.seqlens_k = read(fields[7]);
    options.k_scale = read_scale("k_scale", fields[12], k_cache.device);
    options.v_scale = read_scale("v_scale", fields[13], k_cache.device);
    if (fields[4].is_none()) return;
    options.rotary = Rotary{read(fields[4]), read(fields[5]), fields[6].is(Py_True)};
  }

  void run(void* stream) {
    options.stream = stream;
    const nb::gil_scoped_release unlocked;
    if (slots && v_cache)
      return append_kv_to_slots(k_cache, *v_cache, k, v, {*slots, paging.check}, options);
    if (slots) return append_kv_to_slots(k_cache, k, {*slots, paging.check}, options);
    if (v_cache) return append_kv(k_cache, *v_cache, k, v, paging, options);
    append_kv(k_cache, k, paging, options);
  }

  View k_cache;
  std::optional<View> v_cache;
  ConstView k, v;
  Paging paging;
  std::optional<ConstView> slots;
  AppendOptions options;
};

void append_views(const nb::tuple& fields, std::uintptr_t stream) {
  Append(fields, nullptr).run(to_pointer(stream));
}

nb::object append_outside_modes(const Exchange& exchange, const nb::tuple& fields) {
  if (exchange.is_in_a_mode()) return nb::none();
  Append call(fields, &exchange);
  if (!call.is_described() || !is_addressable(call.k) || !is_addressable(call.v) ||
      !exchange.is_writable(fields[0]) || (call.v_cache && !exchange.is_writable(fields[1]))) {
    return nb::none();
  }
  call.run(exchange.current_stream(call.k_cache.device));
  exchange.note_write(fields[0]);
  if (call.v_cache) exchange.note_write(fields[1]);
  return nb::bool_(true);
}

void apply_rope_to_views(const View& x, const View& cos, const View& sin, const View& positions,
                         bool interleaved, const View& out, std::uintptr_t stream) {
  const nb::gil_scoped_release unlocked;
  apply_rope(x, out, positions, {cos, sin, interleaved}, to_pointer(stream));
}

// Merging

using Views = std::vector<View>;

std::vector<ConstView> read_only(const Views& views) { return {views.begin(), views.end()}; }

std::int64_t merge_workspace_floats(const Views& outs, const Views& lses) {
  return floats_for(merge_workspace_bytes(read_only(outs), read_only(lses)));
}

void merge_views(const Views& outs, const Views& lses, const View& out, const View& lse,
                 const View* workspace, std::uintptr_t stream) {
  const MergeOptions options{.stream = to_pointer(stream), .workspace = bytes_of(workspace)};
  const nb::gil_scoped_release unlocked;
  tileattn::merge(read_only(outs), read_only(lses), out, lse, options);
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<Requirements>(module, "Requirements")
      .def_ro("scale", &Requirements::scale)
      .def_ro("workspace_floats", &Requirements::workspace_floats)
      .def_ro("saved_floats", &Requirements::saved_floats)
      .def_ro("needs_forward_strides", &Requirements::needs_forward_strides)
      .def_ro("captured", &Requirements::captured);
  module.def("requirements_of", requirements_of);
  module.def("attention", attend_views, "call"_a, "saved"_a.none(), "out"_a, "lse"_a.none(),
             "max_scores"_a.none(), "workspace"_a.none(), "stream"_a);
  module.def("attention_of_tensors", attend_below_autograd);
  nb::class_<Signature>(module, "Signature")
      .def(nb::init<const std::vector<std::string_view>&>())
      .def("attend_outside_modes", attend_outside_modes);

  module.def("backward_workspace_floats", backward_workspace_floats);
  module.def("backward", backward_of_views, "call"_a, "results"_a, "gradients"_a,
             "workspace"_a.none(), "stream"_a);
  module.def("backward_of_tensors", backward_of_tensors);

  module.def("append_kv", append_views);
  module.def("append_outside_modes", append_outside_modes);
  module.def("apply_rope", apply_rope_to_views);

  module.def("merge_workspace_floats", merge_workspace_floats);
  module.def("merge", merge_views, "outs"_a, "lses"_a, "out"_a, "lse"_a, "workspace"_a.none(),
             "stream"_a);
}

}  // namespace tileattn::python
