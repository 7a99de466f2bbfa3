// The arguments of an attention call. Python passes them as one tuple, which costs the least.
#pragma once

#include <cstdint>
#include <optional>

#include "binding.hpp"
#include "core/validate/attention.hpp"
#include "exchange.hpp"

namespace tileattn::python {

/// In the order of tileattn._ops.call.Call.
enum class Argument : std::uint8_t {
  q,
  k,
  v,
  bias,
  sinks,
  alibi_slopes,
  mask,
  key_range,
  cu_seqlens_q,
  cu_seqlens_k,
  seed,
  q_offset,
  causal,
  window,
  scale,
  softcap,
  dropout,
  deterministic,
  config,
  packed,
  max_seqlen_q,
  max_seqlen_k,
  return_lse,
  out,
  saves,
  count,
};

class Call {
 public:
  /// The arrays are torch's tensors if there is an `exchange`, and else Views.
  Call(const nb::tuple& arguments, const Exchange* exchange);

  /// False if some array has no usable view, or dropout has no seed yet. Nothing else of the call
  /// may then be relied on.
  [[nodiscard]] bool is_described() const { return is_described_; }

  [[nodiscard]] nb::handle operator[](Argument argument) const {
    return PyTuple_GET_ITEM(arguments_.ptr(), static_cast<Py_ssize_t>(argument));
  }

  [[nodiscard]] Inputs inputs() const {
    return {q_, k_, v_, options_, packing_ ? &*packing_ : nullptr};
  }

  [[nodiscard]] const std::optional<View>& given_out() const { return out_; }
  AttentionOptions& options() { return options_; }

 private:
  View array(Argument argument);
  void read_operand(Argument argument, std::optional<ConstView>& operand);
  void read_q_offset();
  void read_dropout();

  nb::handle arguments_;
  const Exchange* exchange_;
  bool is_described_ = true;
  ConstView q_, k_, v_;
  std::optional<View> out_;
  AttentionOptions options_;
  std::optional<Packing> packing_;
};

}  // namespace tileattn::python
