#include "call.hpp"

#include "scalars.hpp"

namespace tileattn::python {

using enum Argument;

Call::Call(const nb::tuple& arguments, const Exchange* exchange)
    : arguments_(arguments), exchange_(exchange) {
  if (arguments.size() != static_cast<std::size_t>(count)) {
    throw nb::type_error("expected the fields of a tileattn._ops.call.Call");
  }
  const Call& call = *this;
  q_ = array(q);
  k_ = array(k);
  v_ = array(v);
  if (!call[out].is_none()) out_ = array(out);

  options_.causal = call[causal].is(Py_True);
  options_.window = to_window(call[window]);
  options_.scale = to_real("scale", call[scale]);
  options_.softcap = to_real("softcap", call[softcap]);
  read_operand(alibi_slopes, options_.alibi_slopes);
  read_operand(sinks, options_.sinks);
  read_operand(bias, options_.bias);
  read_operand(mask, options_.mask);
  if (!call[q_offset].is_none()) read_q_offset();
  read_operand(key_range, options_.key_range);
  read_dropout();
  options_.deterministic = call[deterministic].is(Py_True);
  options_.config = to_kernel_choice(call[config]);

  if (call[packed].is(Py_True)) {
    const View starts = array(cu_seqlens_q);
    const bool is_shared = call[cu_seqlens_k].is(call[cu_seqlens_q]);
    packing_ = Packing{.cu_seqlens_q = starts,
                       .cu_seqlens_k = is_shared ? starts : array(cu_seqlens_k),
                       .max_seqlen_q = to_integer("max_seqlen_q", call[max_seqlen_q]),
                       .max_seqlen_k = to_integer("max_seqlen_k", call[max_seqlen_k])};
  }
}

View Call::array(Argument argument) {
  if (exchange_ == nullptr) return nb::cast<const View&>((*this)[argument]);
  const std::optional<View> view = exchange_->view_of((*this)[argument]);
  if (view && is_aligned(*view)) return *view;
  is_described_ = false;
  return {};
}

void Call::read_operand(Argument argument, std::optional<ConstView>& operand) {
  if ((*this)[argument].is_none()) return;
  operand = array(argument);
  // Python converts the other 16-bit float to fp32.
  const DType dtype = operand->dtype;
  const bool is_logit = argument != mask && argument != key_range;
  if (exchange_ != nullptr && is_logit && dtype != q_.dtype && dtype != DType::fp32) {
    is_described_ = false;
  }
}

void Call::read_q_offset() {
  const nb::handle value = (*this)[q_offset];
  if (exchange_ != nullptr ? !exchange_->is_tensor(value) : !nb::isinstance<View>(value)) {
    const auto offset = to_integer("q_offset", value, "an integer, an array like q or None");
    if (offset) options_.q_offset = *offset;
    return;
  }
  const ConstView offsets = array(q_offset);
  // As in torch's own operations, a 0-d tensor on the CPU may stand for a number on a GPU.
  const bool is_number =
      offsets.shape.rank() == 0 && offsets.data != nullptr && !on_gpu(offsets) && on_gpu(q_);
  if (is_number && offsets.dtype == DType::int64) {
    options_.q_offset = *static_cast<const std::int64_t*>(offsets.data);
  } else if (is_number && offsets.dtype == DType::int32) {
    options_.q_offset = std::int64_t{*static_cast<const std::int32_t*>(offsets.data)};
  } else {
    options_.q_offset = offsets;
  }
}

void Call::read_dropout() {
  PyObject* probability = (*this)[dropout].ptr();
  if (!(*this)[seed].is_none()) {
    options_.dropout =
        Dropout{.probability = nb::cast<double>(nb::handle(probability)), .seed = array(seed)};
    return;
  }
  // Python checks any other value, and draws the seed.
  const bool is_number = PyFloat_CheckExact(probability) || PyLong_CheckExact(probability);
  if (!is_number || PyObject_IsTrue(probability) != 0) is_described_ = false;
}

}  // namespace tileattn::python
