// From the views of attention, its backward and merge to their problems. Each check throws an Error
// that names the argument.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "core/merge_problem.hpp"
#include "core/options.hpp"
#include "core/problem.hpp"
#include "core/views.hpp"
#include "tileattn/backward.hpp"
#include "tileattn/shape.hpp"

namespace tileattn {

/// Checks all that is only read: ranks, shapes, dtypes, devices, limits and options. Any layout
/// of q, k and v passes, so that the Python layer can refuse bad input before it copies them.
/// Only a cache must be usable in place.
Problem check_inputs(const Inputs& inputs);

/// Checks `out` and the options' `lse`, `max_scores` and `saved`, and that they overlap neither an
/// input nor each other nor themselves. Any other layout of `out` passes.
void check_outputs(Problem& problem, const Inputs& inputs, const View& out);

/// What check_outputs() ends with. Outputs that were just allocated need no more than this.
void adopt_outputs(Problem& problem, const AttentionOptions& options, const View& out);

/// The part of the options' `saved` that the call uses, if it is given. Refuses one that is unfit.
std::optional<ConstView> used_saved(const Problem& problem, const AttentionOptions& options);

/// Refuses a view that is to be written if it overlaps itself, q, k, v or a tensor that the options
/// or the packing or paging only read.
void check_writable(Argument name, const ConstView& view, const Inputs& inputs);

/// Checks that the options' workspace has `bytes` that nothing else in the call uses, and adopts
/// it. A call without a cache may also have none.
void check_workspace(Problem& problem, const Inputs& inputs, const ConstView& out,
                     std::size_t bytes);

Axes out_shape(const Problem& problem);
Axes lse_shape(const Problem& problem);

/// The arguments of attention_backward() or attention_varlen_backward().
struct BackwardCall {
  const BackwardTensors& tensors;
  const AttentionOptions& options;
  const Packing* packing = nullptr;
};

/// Checks all but the workspace, whose size depends on the problem.
BackwardProblem check_backward(const BackwardCall& call);

/// Checks that the workspace has `bytes` that nothing else in the call uses, and adopts it.
void check_backward_workspace(BackwardProblem& problem, const BackwardCall& call,
                              std::size_t bytes);

/// Leaves the result and the workspace unset.
MergeProblem check_merge_parts(std::span<const ConstView> outs, std::span<const ConstView> lses);

MergeProblem check_merge(std::span<const ConstView> outs, std::span<const ConstView> lses,
                         const View& out, const View& lse, std::span<std::byte> workspace);

/// The problem of contiguous tensors of that shape on a GPU, with null data. A head dim that is
/// no multiple of 8 is padded, as the Python layer would. Throws if no GPU kernel takes the shape.
Problem problem_of(const Shape& shape, int gpu = 0);

/// How many pairs of a query and a key a window keeps in one sequence. A causal mask is a `right`
/// of 0.
double visible_pairs(std::int64_t seq_q, std::int64_t seq_k, std::optional<std::int64_t> left,
                     std::optional<std::int64_t> right);

/// The multiplications and additions of the two GEMMs, for the keys that each query sees.
double useful_flops(const Problem& problem);

}  // namespace tileattn
