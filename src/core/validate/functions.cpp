#include "core/validate/functions.hpp"

#include <algorithm>
#include <limits>

#include "core/describe.hpp"
#include "core/function/program.hpp"
#include "core/views.hpp"

namespace tileattn {
namespace {

constexpr std::int64_t kLargestIndex = std::numeric_limits<int>::max();

/// A problem without scores loads nothing.
void check_captured(Argument name, const ConstView& array, Device device, Argument owner,
                    bool has_scores) {
  const std::string captured = concat("an array that ", name, " captures");
  check_well_formed(captured, array);
  check_same_device(captured, array, device, owner);
  require_aligned(captured, array);
  if (array.empty() && has_scores) refuse(name, " reads an empty array, of shape ", array.shape);
  for (int axis = 0; axis < array.shape.rank(); ++axis) {
    if (array.shape[axis] <= kLargestIndex &&
        std::abs(stride_of(array, axis)) <= kLargestIndex / size_of(array.dtype))
      continue;
    refuse(name, " captures an array of shape ", array.shape, " and strides ", array.strides,
           ", but its sizes, and its strides in bytes, must be below 2^31");
  }
}

const Function::Body* checked_mask(Argument name, const Function& mask, Device device,
                                   Argument owner, bool has_scores) {
  const Function::Body* body = mask.body();
  if (body->program->uses(Op::score)) refuse(name, " reads the score, which only score_mod may");
  if (body->result.dtype() != DType::boolean) {
    refuse_type(name, " gives ", body->result.dtype(),
                ", but it must give booleans; compare it with 0");
  }
  for (const ConstView& array : body->arrays)
    check_captured(name, array, device, owner, has_scores);
  return body;
}

/// The lengths of packed and paged sequences are not known here, and are left to check_entries().
void check_covers(const BlockMask& mask, Problem& problem) {
  const Axes& shape = mask.keep().shape;
  const Axes needed{problem.batch, problem.heads,
                    device::ceil_div(problem.seq_q, mask.size().queries),
                    device::ceil_div(problem.seq_k, mask.size().keys)};
  const bool has_lengths = !problem.packed() && !problem.paged();
  for (int axis = 0; axis < (has_lengths ? 4 : 2); ++axis) {
    if (axis < 2 ? shape[axis] == 1 || shape[axis] == needed[axis] : shape[axis] >= needed[axis])
      continue;
    refuse("block_mask"_arg, " has blocks of shape ", shape,
           ", but this call needs (batch or 1, heads or 1, query blocks, key blocks) = ", needed);
  }
  problem.block_size = mask.size();
  if (has_lengths) return;
  problem.covered = {std::min(shape[2], kLargestIndex) * mask.size().queries,
                     std::min(shape[3], kLargestIndex) * mask.size().keys};
}

}  // namespace

void check_functions(Problem& problem, const AttentionOptions& options) {
  if (!options.score_mod && !options.mask_mod && !options.block_mask) return;
  const bool has_scores = !problem.empty() && problem.seq_k > 0;
  if (options.key_indices)
    refuse("key_indices"_arg, " is given, but it takes no score_mod, mask_mod or block_mask");
  if (std::max({problem.batch, problem.heads, problem.seq_q, problem.seq_k}) > kLargestOffset) {
    refuse("q"_arg, " and its keys have (batch, heads, seq_q, seq_k) = ",
           Axes{problem.batch, problem.heads, problem.seq_q, problem.seq_k},
           ", but a function's indices are int32, so each must be at most 2^30");
  }
  if (const Function::Body* score = options.score_mod.body()) {
    if (score->result.dtype() != DType::fp32) {
      refuse_type("score_mod"_arg, " gives ", score->result.dtype(),
                  ", but it must give floats; pass a mask as mask_mod");
    }
    for (const ConstView& array : score->arrays)
      check_captured("score_mod", array, problem.device, "q", has_scores);
    if (has_scores) problem.score_mod = score;
  }
  if (options.block_mask) {
    if (options.mask_mod)
      refuse("block_mask"_arg, " is given beside ", "mask_mod"_arg, ", but it takes its place");
    check_covers(*options.block_mask, problem);
    problem.mask_mod =
        checked_mask("block_mask", options.block_mask->function(), problem.device, "q", has_scores);
  } else if (options.mask_mod) {
    problem.mask_mod = checked_mask("mask_mod", options.mask_mod, problem.device, "q", has_scores);
  }
  if (!has_scores) problem.mask_mod = nullptr;
}

void check_apart_from_functions(Argument name, const ConstView& view,
                                const AttentionOptions& options) {
  const auto check = [&](Argument captured, const Function& function) {
    for (const ConstView& array : function.arrays()) check_apart(name, view, captured, array);
  };
  if (options.score_mod) check("an array that score_mod captures", options.score_mod);
  if (options.mask_mod) check("an array that mask_mod captures", options.mask_mod);
  if (options.block_mask) check("block_mask", options.block_mask->function());
}

ClassifyProblem check_classify(const Function& mask_mod, const View& keep, const View& full,
                               const ClassifyOptions& options) {
  if (!mask_mod) refuse("mask_mod"_arg, " is not given");
  if (std::min(options.seq_q, options.seq_k) < 0 ||
      std::max(options.seq_q, options.seq_k) > kLargestOffset) {
    refuse("seq_q"_arg, " is ", options.seq_q, " and ", "seq_k"_arg, " is ", options.seq_k,
           ", but both must be from 0 to 2^30");
  }
  const std::int64_t offset = options.q_offset.value_or(options.seq_k - options.seq_q);
  if (offset < -kLargestOffset || offset > kLargestOffset)
    refuse("q_offset"_arg, " is ", offset, ", but it must be within ±2^30");
  check_view("keep", keep, 4, "(batch, heads, query blocks, key blocks)");
  const Axes shape{keep.shape[0], keep.shape[1],
                   device::ceil_div(options.seq_q, BlockSize{}.queries),
                   device::ceil_div(options.seq_k, BlockSize{}.keys)};
  for (const auto& [name, view] : {std::pair{"keep"_arg, keep}, std::pair{"full"_arg, full}}) {
    check_shape(name, view, shape);
    check_well_formed(name, view);
    check_dtype(name, view, DType::boolean);
    check_same_device(name, view, keep.device, "keep");
    require_contiguous(name, view);
    for (const ConstView& array : mask_mod.arrays())
      check_apart(name, view, "an array that mask_mod captures", array);
  }
  check_apart("full", full, "keep", keep);
  return {.mask_mod = checked_mask("mask_mod", mask_mod, keep.device, "keep", !keep.empty()),
          .device = keep.device,
          .shape = shape,
          .seq_q = options.seq_q,
          .seq_k = options.seq_k,
          .q_offset = offset,
          .keep = static_cast<std::uint8_t*>(keep.data),
          .full = static_cast<std::uint8_t*>(full.data)};
}

}  // namespace tileattn
