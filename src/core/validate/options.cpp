#include "core/validate/options.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "core/describe.hpp"
#include "core/validate/views.hpp"
#include "device/shared/variant.hpp"
#include "util/text.hpp"

namespace tileattn {
namespace {

using device::native_head_dim;

constexpr double kLargestScale = 1e38;
constexpr double kSmallestSoftcap = 1e-12;
constexpr double kLargestSoftcap = 1e12;
// Longer than any sequence, and short enough to be added to a position.
constexpr std::int64_t kLongestWindowSide = std::int64_t{1} << 60;

double checked_scale(std::optional<double> scale, std::int64_t dim) {
  if (!scale) return 1 / std::sqrt(static_cast<double>(dim));
  if (!(std::abs(*scale) <= kLargestScale)) {
    refuse("scale is ", *scale, ", but it must be finite and within ±", kLargestScale);
  }
  return *scale;
}

double checked_softcap(double softcap) {
  if (softcap >= kSmallestSoftcap && softcap <= kLargestSoftcap) return softcap;
  refuse("softcap is ", softcap, ", but it must be from ", kSmallestSoftcap, " to ",
         kLargestSoftcap, "; pass None (in C++, std::nullopt) for no cap");
}

std::int64_t checked_side(std::string_view side, std::int64_t keys) {
  if (keys < 0) {
    refuse("window's ", side, " side is ", keys,
           ", but it must be 0 or more; pass None (in C++, std::nullopt) for an unbounded side");
  }
  return std::min(keys, kLongestWindowSide);
}

void fold_window(Problem& problem, bool causal, const Window& window) {
  if (window.left) problem.lookback = checked_side("left", *window.left);
  const std::int64_t right = window.right ? checked_side("right", *window.right) : 0;
  problem.causal = causal || window.right.has_value();
  problem.lookahead = causal ? 0 : right;
}

std::optional<std::int64_t> checked_hint(std::string_view name, std::optional<std::int64_t> longest,
                                         std::int64_t total) {
  if (!longest) return std::nullopt;
  if (*longest < 0) refuse(name, " is ", *longest, ", but it must be 0 or more, or None");
  return std::min(*longest, total);
}

void check_config_fits(const Config& config, const Problem& problem) {
  if (config.dtype() != problem.dtype) {
    refuse("config ", config.str(), " is for dtype ", config.dtype(), ", but q has ",
           problem.dtype);
  }
  const std::int64_t dim = std::max(problem.dim, problem.dim_v);
  if (config.d_head() != native_head_dim(dim)) {
    refuse("config ", config.str(), " has d_head ", config.d_head(), ", but head dim ", dim,
           native_head_dim(dim) == 0 ? std::string(" fits no config")
                                     : concat(" needs d_head ", native_head_dim(dim)));
  }
}

/// What an operand's elements are.
enum class Element { logit, index, flag };

/// Checks all but the shape, and leaves the strides to the caller.
Strided checked_operand(std::string_view name, const ConstView& view, Element element,
                        const Problem& problem) {
  check_well_formed(name, view);
  check_same_device(name, view, problem.device);
  const DType dtype = view.dtype;
  if (element == Element::logit && dtype != DType::fp32 && dtype != problem.dtype) {
    refuse_type(name, " has dtype ", dtype, ", but it must be fp32 or the dtype of q, ",
                problem.dtype);
  }
  if (element == Element::index) check_index_dtype(name, view);
  if (element == Element::flag && dtype != DType::boolean) {
    refuse_type(name, " has dtype ", dtype, ", but it must be bool; ",
                is_floating_point(dtype) ? "pass an additive mask as bias" : "pass mask != 0");
  }
  require_aligned(name, view);
  return {.data = view.empty() ? nullptr : view.data, .dtype = dtype};
}

Strided checked_slopes(const ConstView& view, const Problem& problem) {
  Strided slopes = checked_operand("alibi_slopes", view, Element::logit, problem);
  const Axes shared{problem.heads};
  const Axes per_sequence{problem.batch, problem.heads};
  if (view.shape == per_sequence) {
    slopes.batch_stride = stride_of(view, 0);
  } else if (view.shape != shared) {
    refuse("alibi_slopes has shape ", view.shape, ", but it must be (heads,) = ", shared,
           " or (batch, heads) = ", per_sequence);
  }
  slopes.head_stride = stride_of(view, view.shape.rank() - 1);
  return slopes;
}

Strided checked_sinks(const ConstView& view, const Problem& problem) {
  Strided sinks = checked_operand("sinks", view, Element::logit, problem);
  const Axes shape{problem.heads};
  if (view.shape != shape) {
    refuse("sinks has shape ", view.shape, ", but it must be (heads,) = ", shape);
  }
  sinks.head_stride = stride_of(view, 0);
  return sinks;
}

/// A bias or a mask: one element a score, broadcast by NumPy's rules.
Strided checked_per_score(std::string_view name, const ConstView& view, Element element,
                          const Problem& problem) {
  if (problem.packed()) refuse(name, " is given, but attention_varlen takes none");
  Strided operand = checked_operand(name, view, element, problem);
  const Axes scores{problem.batch, problem.heads, problem.seq_q, problem.seq_k};
  Axes strides{0, 0, 0, 0};
  const int lacking = scores.rank() - view.shape.rank();
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (view.shape[axis] != 1 && view.shape[axis] != scores[lacking + axis]) {
      refuse(name, " has shape ", view.shape,
             ", but it must broadcast to (batch, heads, seq_q, seq_k) = ", scores);
    }
    strides[lacking + axis] = stride_of(view, axis);
  }
  operand.batch_stride = strides[0];
  operand.head_stride = strides[1];
  operand.row_stride = strides[2];
  operand.key_stride = strides[3];
  return operand;
}

std::int64_t checked_offset(std::int64_t offset) {
  if (offset < -kLargestOffset || offset > kLargestOffset) {
    refuse("q_offset is ", offset, ", but it must be within ±2^30");
  }
  return offset;
}

Strided checked_offsets(const ConstView& view, const Problem& problem) {
  Strided offsets = checked_operand("q_offset", view, Element::index, problem);
  if (view.shape.rank() == 0) return offsets;
  const Axes shape{problem.batch};
  if (view.shape != shape) {
    refuse("q_offset has shape ", view.shape, ", but it must be () or (batch,) = ", shape);
  }
  offsets.batch_stride = stride_of(view, 0);
  return offsets;
}

Strided checked_key_range(const ConstView& view, const Problem& problem) {
  if (problem.packed()) refuse("key_range is given, but attention_varlen takes none");
  Strided range = checked_operand("key_range", view, Element::index, problem);
  const Axes shape{problem.batch, 2};
  if (view.shape != shape) {
    refuse("key_range has shape ", view.shape, ", but it must be (batch, 2) = ", shape);
  }
  range.batch_stride = stride_of(view, 0);
  range.key_stride = stride_of(view, 1);
  return range;
}

Strided checked_boundaries(std::string_view name, const ConstView& view, const Problem& problem) {
  Strided boundaries = checked_operand(name, view, Element::index, problem);
  if (view.shape.rank() != 1 || view.empty()) {
    refuse(name, " has shape ", view.shape, ", but it must be one axis of batch + 1 entries");
  }
  boundaries.batch_stride = stride_of(view, 0);
  return boundaries;
}

void check_dropout(Problem& problem, const Dropout& dropout) {
  const auto& [probability, seed] = dropout;
  if (probability == 0) return;
  if (std::isnan(probability) || probability < 0 || probability > 1) {
    refuse("dropout is ", probability, ", but it must be from 0 to 1");
  }
  check_well_formed("dropout's seed", seed);
  check_same_device("dropout's seed", seed, problem.device);
  check_dtype("dropout's seed", seed, DType::int64);
  if (std::ranges::count(seed.shape, 1) != seed.shape.rank()) {
    refuse("dropout's seed has shape ", seed.shape, ", but it must have one element");
  }
  require_aligned("dropout's seed", seed);
  problem.dropout = probability;
  problem.seed = static_cast<const std::uint64_t*>(seed.data);
}

device::Scalars scalars_of(const Problem& problem) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  const bool is_capped = problem.softcap != 0;
  const double last_factor = is_capped ? problem.softcap : problem.scale;
  const double unit = problem.bias || problem.scales_first() ? 1 : last_factor;
  const double before_cap = is_capped ? problem.scale / problem.softcap : 0;
  return {.before_cap = static_cast<float>(std::clamp(before_cap, -kLargest, kLargest)),
          .before_bias = static_cast<float>(last_factor),
          .unit = static_cast<float>(unit),
          .unit_log2 = static_cast<float>(unit * std::numbers::log2e)};
}

}  // namespace

void check_packing(Problem& problem, const Packing& packing) {
  problem.cu_seqlens_q = checked_boundaries("cu_seqlens_q", packing.cu_seqlens_q, problem);
  problem.cu_seqlens_k = checked_boundaries("cu_seqlens_k", packing.cu_seqlens_k, problem);
  if (packing.cu_seqlens_k.shape != packing.cu_seqlens_q.shape) {
    refuse("cu_seqlens_k has shape ", packing.cu_seqlens_k.shape,
           ", but it must equal that of cu_seqlens_q, ", packing.cu_seqlens_q.shape);
  }
  problem.batch = packing.cu_seqlens_q.shape[0] - 1;
  problem.max_seqlen_q = checked_hint("max_seqlen_q", packing.max_seqlen_q, problem.seq_q);
  problem.max_seqlen_k = checked_hint("max_seqlen_k", packing.max_seqlen_k, problem.seq_k);
}

void check_options(Problem& problem, const AttentionOptions& options) {
  fold_window(problem, options.causal, options.window);
  problem.scale = checked_scale(options.scale, problem.dim);
  if (options.softcap) problem.softcap = checked_softcap(*options.softcap);
  if (options.alibi_slopes) problem.alibi_slopes = checked_slopes(*options.alibi_slopes, problem);
  if (options.sinks) problem.sinks = checked_sinks(*options.sinks, problem);
  if (options.bias) {
    problem.bias = checked_per_score("bias", *options.bias, Element::logit, problem);
  }
  if (options.mask) problem.mask = checked_per_score("mask", *options.mask, Element::flag, problem);
  if (const auto* offset = std::get_if<std::int64_t>(&options.q_offset)) {
    problem.q_offset = checked_offset(*offset);
  } else if (const auto* offsets = std::get_if<ConstView>(&options.q_offset)) {
    problem.q_offsets = checked_offsets(*offsets, problem);
  }
  if (options.key_range) problem.key_range = checked_key_range(*options.key_range, problem);
  if (options.dropout) check_dropout(problem, *options.dropout);
  problem.scalars = scalars_of(problem);
  if (const auto* config = std::get_if<Config>(&options.config)) {
    check_config_fits(*config, problem);
  }
}

}  // namespace tileattn
