// The table of the attention functions' options, and their validation. The binding's reader, the
// torch operators' schemas, staging and the overlap checks all follow the table.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>

#include "core/problem.hpp"
#include "core/refusal.hpp"
#include "tileattn/attention.hpp"
#include "tileattn/paged.hpp"

namespace tileattn {

/// attention(), attention_varlen() or attention_paged(). They differ in addressing only.
enum CallKind : std::uint8_t { kDenseCall = 1, kPackedCall = 2, kPagedCall = 4 };

/// The arguments of one of those calls, less `out`.
struct Inputs {
  const ConstView& q;
  const ConstView& k;
  const ConstView& v;
  const AttentionOptions& options;
  const Packing* packing = nullptr;
  const Paging* paging = nullptr;  ///< k and v are then caches
  DType fp8_out = DType::bf16;     ///< the dtype of out if q is e4m3

  [[nodiscard]] DType out_dtype() const { return q.dtype == DType::e4m3 ? fp8_out : q.dtype; }

  [[nodiscard]] CallKind kind() const {
    if (paging != nullptr) return kPagedCall;
    return packing != nullptr ? kPackedCall : kDenseCall;
  }
};

using Offset = decltype(AttentionOptions::q_offset);

struct Option {
  /// What Python takes for it. All but a required tensor, a flag and a probability may be None.
  enum class Kind : std::uint8_t {
    tensor,
    required_tensor,
    offset,  ///< a tensor or an integer
    flag,
    optional_flag,
    integer,
    real,
    probability,
    window,
    config,
    scale,     ///< a tensor or a real number
    function,  ///< a mask or score function, or a BlockMask
  };

  /// What the elements of a tensor may be.
  enum class Elements : std::uint8_t {
    none,
    logits,   ///< fp32 or the dtype of out
    indices,  ///< int32 or int64
    booleans,
    int64,
    fp32,
  };

  /// Where its value lies.
  using Member =
      std::variant<bool AttentionOptions::*, std::optional<double> AttentionOptions::*,
                   std::optional<ConstView> AttentionOptions::*, Window AttentionOptions::*,
                   Offset AttentionOptions::*, KernelChoice AttentionOptions::*, double Dropout::*,
                   ConstView Dropout::*, ConstView Packing::*,
                   std::optional<std::int64_t> Packing::*, bool Paging::*, ConstView Paging::*,
                   std::optional<ConstView> Paging::*, Fp8Scale AttentionOptions::*,
                   Function AttentionOptions::*, std::optional<BlockMask> AttentionOptions::*>;

  std::string_view name;
  Kind kind;
  int calls;  ///< the CallKinds that take it
  Member member;
  Elements elements = Elements::none;
  bool has_gradient = false;
};

std::span<const Option> option_table();

/// Whether such a call takes the option of that name. It is false if there is no such option.
bool takes_option(CallKind call, std::string_view name);

/// Sets the batch too, so it comes before check_options().
void check_packing(Problem& problem, const Packing& packing);

/// Checks all options that are only read, and enters them in a problem whose dtype, device and
/// sizes are known.
void check_options(Problem& problem, const Inputs& inputs);

/// The dtype of `out` that the options suit if q is e4m3, for a caller who has no `out` yet.
DType fp8_out_implied_by(const AttentionOptions& options);

/// Refuses a view that is to be written if it overlaps a tensor of the options or the packing.
void check_apart_from_options(Argument name, const ConstView& view, const Inputs& inputs);

}  // namespace tileattn
