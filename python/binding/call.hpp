// The arguments of a call, from Python's objects. Python passes them in one tuple, which costs the
// least.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "binding.hpp"
#include "core/options.hpp"
#include "exchange.hpp"
#include "function.hpp"

namespace tileattn::python {

/// As in torch's own operations, a 0-d tensor on the CPU may stand for a number on a GPU.
bool stands_for_a_number(const ConstView& view, Device device);

/// Reads torch's tensors if there is an `exchange`, and else Views.
class ViewReader {
 public:
  explicit ViewReader(const Exchange* exchange) : exchange_(exchange) {}

  View read(nb::handle array);
  std::optional<View> read_optional(nb::handle array);

  /// An array that a mask or score function reads.
  View read_captured(nb::handle array);

  /// Whether the value is of the kind that read() takes.
  [[nodiscard]] bool is_array(nb::handle value) const;

  /// `device` is that of the tensor that it scales.
  Fp8Scale read_scale(Argument name, nb::handle value, Device device);

  /// False if Python must prepare the call first, as when a tensor has no usable view. Nothing that
  /// was read may then be relied on.
  [[nodiscard]] bool is_described() const { return is_described_; }

 protected:
  const Exchange* exchange_;
  bool is_described_ = true;

 private:
  nb::handle last_array_;  // neighbours are often one tensor, as cu_seqlens_q and cu_seqlens_k are
  View last_view_;
};

/// Where a function has the fields of a tileattn._ops.call.Call among the values that it passes.
struct Signature {
  /// Refuses a name that is no field. Only options may be left out.
  explicit Signature(const std::vector<std::string_view>& names);

  /// That of a whole Call.
  static const Signature& of_call();

  std::size_t size;
  std::size_t kind, q, k, v, return_lse, return_max_scores, out;
  std::vector<std::pair<Option, std::size_t>> options;
};

/// A call of attention(), attention_varlen() or attention_paged().
class Call : public ViewReader {
 public:
  Call(const nb::tuple& values, const Exchange* exchange,
       const Signature& signature = Signature::of_call());

  [[nodiscard]] Inputs inputs() const {
    return {q_,
            k_,
            v_,
            options,
            kind_ == kPackedCall ? &packing_ : nullptr,
            kind_ == kPagedCall ? &paging_ : nullptr,
            out ? out->dtype : DType::bf16};
  }

  AttentionOptions options;
  nb::handle q_array, out_array;
  std::optional<View> out;
  bool returns_lse = false;
  bool returns_max_scores = false;
  std::optional<Trace> score_trace;

 private:
  void read_option(const Option& option, nb::handle value, bool& flag);
  void read_option(const Option& option, nb::handle value, double& probability);
  void read_option(const Option& option, nb::handle value, std::optional<double>& real);
  void read_option(const Option& option, nb::handle value, std::optional<std::int64_t>& integer);
  void read_option(const Option& option, nb::handle value, ConstView& tensor);
  void read_option(const Option& option, nb::handle value, std::optional<ConstView>& tensor);
  void read_option(const Option& option, nb::handle value, Offset& offset);
  void read_option(const Option& option, nb::handle value, Window& window);
  void read_option(const Option& option, nb::handle value, KernelChoice& config);
  void read_option(const Option& option, nb::handle value, Fp8Scale& scale);
  void read_option(const Option& option, nb::handle value, Function& function);
  void read_option(const Option& option, nb::handle value, std::optional<BlockMask>& mask);

  /// Nothing if Python must trace the function first, or describe its arrays.
  std::optional<Trace> read_trace(const Option& option, nb::handle value);

  bool is_traced_;  // a public function's own values are not
  CallKind kind_;
  ConstView q_, k_, v_;
  Packing packing_;
  Paging paging_;
};

}  // namespace tileattn::python
