#include "outputs.hpp"

#include <tuple>
#include <utility>

#include "core/saved_layout.hpp"
#include "core/validate/attention.hpp"

namespace tileattn::python {

Workspace::Workspace(const Exchange& exchange, const Call& call, Device device, std::size_t size) {
  if (size == 0) return;
  View floats;
  std::tie(tensor, floats) =
      exchange.allocate(call[Argument::q], device, DType::fp32, {floats_for(size)});
  bytes = bytes_of(&floats);
}

std::optional<Outputs> Outputs::prepare(const Exchange& exchange, const Call& call,
                                        const Inputs& inputs, AttentionOptions& options,
                                        Problem& problem) {
  const auto allocate = [&](DType dtype, const Axes& shape) {
    return exchange.allocate(call[Argument::q], problem.device, dtype, shape);
  };
  const std::optional<View>& given = call.given_out();
  Outputs outputs;
  View out;
  outputs.is_given_ = given.has_value();
  std::tie(outputs.out_, out) = given ? std::pair(nb::borrow(call[Argument::out]), *given)
                                      : allocate(problem.dtype, out_shape(problem));
  if (!is_addressable(out) || (given && !exchange.is_writable(outputs.out_))) return std::nullopt;
  if (call[Argument::return_lse].is(Py_True)) {
    std::tie(outputs.lse_, options.lse) = allocate(DType::fp32, lse_shape(problem));
  }

  if (call[Argument::saves].is(Py_True)) {
    const auto [tensor, floats] = allocate(DType::fp32, {floats_for(SavedLayout(problem).bytes())});
    outputs.saved_ = tensor;
    options.saved = bytes_of(&floats);
  }
  if (given) {
    check_outputs(problem, inputs, out);
  } else {
    adopt_outputs(problem, options, out);
  }
  return outputs;
}

nb::object Outputs::finish(const Exchange& exchange) {
  if (is_given_) exchange.note_write(out_);
  if (saved_.is_valid()) return nb::make_tuple(out_, lse_, saved_);
  if (lse_.is_valid()) return nb::make_tuple(out_, lse_);
  return std::move(out_);
}

}  // namespace tileattn::python
