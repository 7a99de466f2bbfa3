// From views to a Problem. Each check throws an Error that names the argument.
#pragma once

#include <cstddef>
#include <string_view>

#include "core/problem.hpp"
#include "core/validate/views.hpp"
#include "tileattn/attention.hpp"
#include "tileattn/paged.hpp"

namespace tileattn {

/// The arguments of attention(), attention_varlen() or attention_paged(), less `out`.
struct Inputs {
  const ConstView& q;
  const ConstView& k;
  const ConstView& v;
  const AttentionOptions& options;
  const Packing* packing = nullptr;
  const Paging* paging = nullptr;  ///< k and v are then caches
};

/// Checks all that is only read: ranks, shapes, dtypes, devices, limits and options. Any layout
/// of q, k and v passes, so that the Python layer can refuse bad input before it copies them.
Problem check_inputs(const Inputs& inputs);

/// Checks `out` and the options' `lse` and `saved`, and that they overlap neither an input nor each
/// other nor themselves. Any other layout of `out` passes.
void check_outputs(Problem& problem, const Inputs& inputs, const View& out);

/// What check_outputs() ends with. Outputs that were just allocated need no more than this.
void adopt_outputs(Problem& problem, const AttentionOptions& options, const View& out);

/// The part of the options' `saved` that the call uses, if it is given. Refuses one that is unfit.
std::optional<ConstView> used_saved(const Problem& problem, const AttentionOptions& options);

/// Refuses a view that is to be written if it overlaps itself, q, k, v or a tensor that the options
/// or the packing or paging only read.
void check_writable(std::string_view name, const ConstView& view, const Inputs& inputs);

/// Checks that the options' workspace has `bytes` that nothing else in the call uses, and adopts
/// it. A call without a cache may also have none.
void check_workspace(Problem& problem, const Inputs& inputs, const ConstView& out,
                     std::size_t bytes);

Axes out_shape(const Problem& problem);
Axes lse_shape(const Problem& problem);

}  // namespace tileattn
