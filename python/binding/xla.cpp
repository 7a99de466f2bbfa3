// The handlers that XLA calls for tileattn.jax, on its own threads and without the GIL. Each option
// of the table is a buffer or an attribute of the same name.
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "api/attention.hpp"
#include "binding.hpp"
#include "core/config/fields.hpp"
#include "core/options.hpp"
#include "core/saved_layout.hpp"
#include "xla_frame.hpp"

namespace tileattn::python {
namespace {

void decode(const XlaFrame& frame, std::string_view name, bool& flag) {
  flag = frame.integer(name).value_or(0) != 0;
}

void decode(const XlaFrame& frame, std::string_view name, std::optional<double>& real) {
  real = frame.real(name);
}

void decode(const XlaFrame& frame, std::string_view name, std::optional<ConstView>& tensor) {
  if (const auto view = frame.find(name)) tensor = *view;
}

void decode(const XlaFrame& frame, std::string_view name, Offset& offset) {
  if (const auto number = frame.integer(name)) offset = *number;
  if (const auto view = frame.find(name)) offset = ConstView(*view);
}

void decode(const XlaFrame& frame, std::string_view name, Fp8Scale& scale) {
  if (const auto number = frame.real(name)) scale = *number;
  if (const auto view = frame.find(name)) scale = ConstView(*view);
}

void decode(const XlaFrame& frame, std::string_view name, Window& window) {
  window = {.left = frame.integer(std::string(name) + "_left"),
            .right = frame.integer(std::string(name) + "_right")};
}

void decode(const XlaFrame& frame, std::string_view name, KernelChoice& config) {
  if (const auto text = frame.text(name)) config = parse_kernel_choice(*text);
}

AttentionOptions options_in(const XlaFrame& frame) {
  AttentionOptions options;
  for (const Option& option : option_table()) {
    std::visit(
        [&](auto member) {
          if constexpr (requires { decode(frame, option.name, options.*member); }) {
            decode(frame, option.name, options.*member);
          }
        },
        option.member);
  }
  if (const auto probability = frame.real("dropout")) {
    // By default JAX has no int64, so the seed comes as its two halves.
    const View halves = frame.at("seed");
    check_shape("seed", halves, {2});
    check_dtype("seed", halves, DType::int32);
    options.dropout = {*probability,
                       View::contiguous(halves.data, DType::int64, {}, halves.device)};
  }
  if (const auto words = frame.find("workspace")) {
    options.workspace = {static_cast<std::byte*>(words->data),
                         words->shape[0] * sizeof(std::int32_t)};
  }
  options.stream = frame.stream();
  return options;
}

std::int64_t residual_words(DType dtype, std::int64_t dim_v) {
  return SavedLayout(dtype, dim_v, 0).residual_bytes / 4;
}

constexpr std::int64_t kRowSumWords = sizeof(device::RowSum) / 4;

/// The two parts of the saved state are buffers of their own, each with the batch as its first
/// axis, so that vmap can split and join them. fp32 has no residuals.
void adopt_saved_parts(Problem& problem, const XlaFrame& frame) {
  const auto part = [&](std::string_view name, std::int64_t width) {
    const View view = frame.at(name);
    check_shape(name, view, {problem.batch, problem.heads, problem.seq_q, width});
    check_dtype(name, view, DType::int32);
    return view.data;
  };
  void* const row_sums = part("row_sums", kRowSumWords);
  const std::int64_t words = residual_words(problem.dtype, problem.dim_v);
  adopt_saved(problem, words == 0 ? row_sums : part("residuals", words));
  problem.row_sums.data = static_cast<device::RowSum*>(row_sums);
}

void run_forward(const XlaFrame& frame) {
  AttentionOptions options = options_in(frame);
  options.lse = frame.at("lse");
  options.max_scores = frame.find("max_scores");
  const ConstView q = frame.at("q");
  const ConstView k = frame.at("k");
  const ConstView v = frame.at("v");
  const View out = frame.at("out");
  const Inputs inputs{q, k, v, options};
  Problem problem = check_inputs(inputs);
  check_outputs(problem, inputs, out);
  if (problem.empty()) return;
  require_addressable("q", q);
  require_addressable("k", k);
  require_addressable("v", v);
  require_addressable("out", out);
  if (frame.find("row_sums")) adopt_saved_parts(problem, frame);
  check_workspace(problem, inputs, out, workspace_bytes(problem, options));
  run_checked(problem, options);
}

void run_backward(const XlaFrame& frame) {
  const AttentionOptions options = options_in(frame);
  const BackwardTensors tensors{.q = frame.at("q"),
                                .k = frame.at("k"),
                                .v = frame.at("v"),
                                .out = frame.at("out"),
                                .lse = frame.at("lse"),
                                .d_out = frame.at("d_out"),
                                .d_lse = frame.find("d_lse"),
                                .d_q = frame.at("d_q"),
                                .d_k = frame.at("d_k"),
                                .d_v = frame.at("d_v"),
                                .d_bias = frame.find("d_bias"),
                                .d_sinks = frame.find("d_sinks")};
  const BackwardCall call{tensors, options};
  BackwardProblem problem = check_backward(call);
  adopt_saved_parts(problem, frame);
  check_backward_workspace(problem, call, workspace_bytes(problem, options));
  run_checked(problem, options);
}

template <Device::Kind kKind, void (*kRun)(const XlaFrame&)>
nb::capsule handler_of() {
  XLA_FFI_Handler* const handler = [](XLA_FFI_CallFrame* frame) {
    return handle_frame(*frame, kKind, kRun);
  };
  return {reinterpret_cast<void*>(handler)};
}

template <Device::Kind kKind>
nb::tuple handlers_on() {
  return nb::make_tuple(handler_of<kKind, run_forward>(), handler_of<kKind, run_backward>());
}

}  // namespace

void bind_xla(nb::module_& module) {
  module.def("xla_handlers", [](bool on_gpu) {
    return on_gpu ? handlers_on<Device::Kind::cuda>() : handlers_on<Device::Kind::cpu>();
  });
  module.def("xla_saved_words", [](DType dtype, std::int64_t dim_v) {
    return nb::make_tuple(residual_words(dtype, dim_v), kRowSumWords);
  });
}

}  // namespace tileattn::python
