#include "core/options.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>
#include <tuple>

#include "core/describe.hpp"
#include "core/scales.hpp"
#include "core/views.hpp"
#include "device/shared/variant.hpp"

namespace tileattn {
namespace {

using device::native_head_dim;
using Elements = Option::Elements;

/// Those with a gradient come first, then the other tensors that a backward may need, and then
/// q_offset. Any other new option goes last, because the torch operators append them in this order.
constexpr auto kOptions = [] {
  using enum Option::Kind;
  using enum Elements;
  using Options = AttentionOptions;
  constexpr int kUnpaged = kDenseCall | kPackedCall;
  constexpr int kAll = kUnpaged | kPagedCall;
  return std::to_array<Option>({
      {"bias", tensor, kDenseCall, &Options::bias, logits, /*has_gradient=*/true},
      {"sinks", tensor, kAll, &Options::sinks, logits, /*has_gradient=*/true},
      {"alibi_slopes", tensor, kAll, &Options::alibi_slopes, logits},
      {"mask", tensor, kDenseCall, &Options::mask, booleans},
      {"key_range", tensor, kDenseCall, &Options::key_range, indices},
      {"cu_seqlens_q", required_tensor, kPackedCall, &Packing::cu_seqlens_q, indices},
      {"cu_seqlens_k", required_tensor, kPackedCall, &Packing::cu_seqlens_k, indices},
      {"seed", tensor, kUnpaged, &Dropout::seed, int64},
      {"seqlens_k", required_tensor, kPagedCall, &Paging::seqlens_k, indices},
      {"page_table", tensor, kPagedCall, &Paging::page_table, indices},
      {"cu_seqlens", tensor, kPagedCall, &Paging::cu_seqlens, indices},
      {"q_offset", offset, kAll, &Options::q_offset, indices},
      {"causal", flag, kAll, &Options::causal},
      {"window", window, kAll, &Options::window},
      {"scale", real, kAll, &Options::scale},
      {"softcap", real, kAll, &Options::softcap},
      {"dropout", probability, kUnpaged, &Dropout::probability},
      {"deterministic", optional_flag, kUnpaged, &Options::deterministic},
      {"config", config, kAll, &Options::config},
      {"max_seqlen_q", integer, kPackedCall, &Packing::max_seqlen_q},
      {"max_seqlen_k", integer, kPackedCall, &Packing::max_seqlen_k},
      {"check", flag, kPagedCall, &Paging::check},
      {"batch_invariant", flag, kAll, &Options::batch_invariant},
      {"q_scale", scale, kAll, &Options::q_scale, fp32},
      {"k_scale", scale, kAll, &Options::k_scale, fp32},
      {"v_scale", scale, kAll, &Options::v_scale, fp32},
      {"key_indices", tensor, kAll, &Options::key_indices, indices},
      {"score_mod", function, kAll, &Options::score_mod},
      {"mask_mod", function, kAll, &Options::mask_mod},
      {"block_mask", function, kAll, &Options::block_mask},
      {"key_starts", tensor, kPagedCall, &Paging::key_starts, indices},
  });
}();

/// Calls f(option, value) for each option that is a `Value` in `owner`. It unrolls when compiled.
template <class Value, class Owner, class F>
void for_each_option(const Owner& owner, F f) {
  const auto visit = [&](const Option& option) {
    if (const auto* member = std::get_if<Value Owner::*>(&option.member)) f(option, owner.**member);
  };
  std::apply([&](const auto&... option) { (visit(option), ...); }, kOptions);
}

constexpr Argument kSeed = "dropout's seed";

bool drops(const AttentionOptions& options) {
  return options.dropout && options.dropout->probability != 0;
}

/// A flag is never refused: it asks for what the other calls do anyway, or have no use for.
void refuse_options_not_taken(const Inputs& inputs) {
  const CallKind call = inputs.kind();
  const auto refuse_given = [&](Argument name) {
    const char* unpaged = call == kPackedCall ? "attention_varlen" : "attention";
    refuse(name, " is given, but ", call == kPagedCall ? "attention_paged" : unpaged,
           " takes none");
  };
  const auto check = [&](const Option& option, const auto& value) {
    if (value && (option.calls & call) == 0) refuse_given(option.name);
  };
  const AttentionOptions& options = inputs.options;
  for_each_option<std::optional<ConstView>>(options, check);
  for_each_option<std::optional<double>>(options, check);
  if (drops(options)) for_each_option<double>(*options.dropout, check);
  if (call == kPagedCall && !options.saved.empty()) refuse_given("saved");
}

constexpr double kLargestScale = 1e38;
constexpr double kSmallestSoftcap = 1e-12;
constexpr double kLargestSoftcap = 1e12;
// Longer than any sequence, and short enough to be added to a position.
constexpr std::int64_t kLongestWindowSide = std::int64_t{1} << 60;

double checked_scale(std::optional<double> scale, std::int64_t dim) {
  if (!scale) return 1 / std::sqrt(static_cast<double>(dim));
  if (!(std::abs(*scale) <= kLargestScale)) {
    refuse("scale"_arg, " is ", *scale, ", but it must be finite and within ±", kLargestScale);
  }
  return *scale;
}

double checked_softcap(double softcap) {
  if (softcap >= kSmallestSoftcap && softcap <= kLargestSoftcap) return softcap;
  refuse("softcap"_arg, " is ", softcap, ", but it must be from ", kSmallestSoftcap, " to ",
         kLargestSoftcap, "; pass None (in C++, std::nullopt) for no cap");
}

std::int64_t checked_side(std::string_view side, std::int64_t keys) {
  if (keys < 0) {
    refuse("window"_arg, "'s ", side, " side is ", keys,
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

std::optional<std::int64_t> checked_hint(Argument name, std::optional<std::int64_t> longest,
                                         std::int64_t total) {
  if (!longest) return std::nullopt;
  if (*longest < 0) refuse(name, " is ", *longest, ", but it must be 0 or more, or None");
  return std::min(*longest, total);
}

void check_config_fits(const Config& config, const Problem& problem) {
  if (config.dtype() != problem.dtype && config.dtype() != problem.q_dtype()) {
    refuse("config"_arg, " ", config.str(), " is for dtype ", config.dtype(), ", but q has ",
           problem.q_dtype(),
           problem.q_dtype() == problem.dtype ? "" : concat(" and out has ", problem.dtype));
  }
  const std::int64_t dim = std::max(problem.dim, problem.dim_v);
  if (config.d_head() != native_head_dim(dim)) {
    refuse("config"_arg, " ", config.str(), " has d_head ", config.d_head(), ", but head dim ", dim,
           native_head_dim(dim) == 0 ? std::string(" fits no config")
                                     : concat(" needs d_head ", native_head_dim(dim)));
  }
}

/// Checks all but the shape, and leaves the strides to the caller.
Strided checked_operand(Argument name, const ConstView& view, const Problem& problem) {
  const Elements elements = std::ranges::find(kOptions, name.name, &Option::name)->elements;
  check_well_formed(name, view);
  check_same_device(name, view, problem.device);
  const DType dtype = view.dtype;
  if (elements == Elements::logits && dtype != DType::fp32 && dtype != problem.dtype) {
    refuse_type(name, " has dtype ", dtype, ", but it must be fp32 or the dtype of ",
                problem.q_dtype() == problem.dtype ? "q, " : "out, ", problem.dtype);
  }
  if (elements == Elements::indices) check_index_dtype(name, view);
  if (elements == Elements::booleans && dtype != DType::boolean) {
    refuse_type(name, " has dtype ", dtype, ", but it must be bool; ",
                is_floating_point(dtype) ? "pass an additive mask as bias" : "pass mask != 0");
  }
  require_aligned(name, view);
  return {.data = view.empty() ? nullptr : view.data, .dtype = dtype};
}

Strided checked_slopes(const ConstView& view, const Problem& problem) {
  Strided slopes = checked_operand("alibi_slopes", view, problem);
  const Axes shared{problem.heads};
  const Axes per_sequence{problem.batch, problem.heads};
  if (view.shape == per_sequence) {
    slopes.batch_stride = stride_of(view, 0);
  } else if (view.shape != shared) {
    refuse("alibi_slopes"_arg, " has shape ", view.shape, ", but it must be (heads,) = ", shared,
           " or (batch, heads) = ", per_sequence);
  }
  slopes.head_stride = stride_of(view, view.shape.rank() - 1);
  return slopes;
}

Strided checked_sinks(const ConstView& view, const Problem& problem) {
  Strided sinks = checked_operand("sinks", view, problem);
  const Axes shape{problem.heads};
  if (view.shape != shape) {
    refuse("sinks"_arg, " has shape ", view.shape, ", but it must be (heads,) = ", shape);
  }
  sinks.head_stride = stride_of(view, 0);
  return sinks;
}

/// A bias or a mask: one element a score, broadcast by NumPy's rules.
Strided checked_per_score(Argument name, const ConstView& view, const Problem& problem) {
  Strided operand = checked_operand(name, view, problem);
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
    refuse("q_offset"_arg, " is ", offset, ", but it must be within ±2^30");
  }
  return offset;
}

Strided checked_offsets(const ConstView& view, const Problem& problem) {
  Strided offsets = checked_operand("q_offset", view, problem);
  if (view.shape.rank() == 0) return offsets;
  const Axes shape{problem.batch};
  if (view.shape != shape) {
    refuse("q_offset"_arg, " has shape ", view.shape, ", but it must be () or (batch,) = ", shape);
  }
  offsets.batch_stride = stride_of(view, 0);
  return offsets;
}

Strided checked_key_range(const ConstView& view, const Problem& problem) {
  Strided range = checked_operand("key_range", view, problem);
  const Axes shape{problem.batch, 2};
  if (view.shape != shape) {
    refuse("key_range"_arg, " has shape ", view.shape, ", but it must be (batch, 2) = ", shape);
  }
  range.batch_stride = stride_of(view, 0);
  range.key_stride = stride_of(view, 1);
  return range;
}

Strided checked_boundaries(Argument name, const ConstView& view, const Problem& problem) {
  Strided boundaries = checked_operand(name, view, problem);
  if (view.shape.rank() != 1 || view.empty()) {
    refuse(name, " has shape ", view.shape, ", but it must be one axis of batch + 1 entries");
  }
  boundaries.batch_stride = stride_of(view, 0);
  return boundaries;
}

void check_key_indices(Problem& problem, const ConstView& view, const AttentionOptions& options) {
  constexpr std::int64_t kMostEntries = std::int64_t{1} << 30;
  problem.key_indices = checked_operand("key_indices", view, problem);
  const int rank = problem.packed() ? 2 : 3;
  const std::int64_t top_k = view.shape.rank() == rank ? view.shape[rank - 1] : 0;
  const Axes shape =
      problem.packed() ? Axes{problem.seq_q, top_k} : Axes{problem.batch, problem.seq_q, top_k};
  if (view.shape != shape) {
    refuse("key_indices"_arg, " has shape ", view.shape, ", but it must be ",
           problem.packed() ? "(total_q, top_k) = ("
                            : concat("(batch, seq_q, top_k) = (", problem.batch, ", "),
           problem.seq_q, ", top_k)");
  }
  if (top_k > kMostEntries)
    refuse("key_indices"_arg, " has ", top_k, " entries for each query, but the most is 2^30");
  if (drops(options) || problem.saves) {
    refuse(drops(options) ? "dropout"_arg : "saved"_arg, " is given, but ", "key_indices"_arg,
           " is for inference only");
  }
  problem.top_k = top_k;
  problem.key_indices.batch_stride = problem.packed() ? 0 : stride_of(view, 0);
  problem.key_indices.row_stride = stride_of(view, rank - 2);
  problem.key_indices.key_stride = stride_of(view, rank - 1);
}

void check_dropout(Problem& problem, const Dropout& dropout) {
  const auto& [probability, seed] = dropout;
  if (std::isnan(probability) || probability < 0 || probability > 1) {
    refuse("dropout"_arg, " is ", probability, ", but it must be from 0 to 1");
  }
  check_well_formed(kSeed, seed);
  check_same_device(kSeed, seed, problem.device);
  check_dtype(kSeed, seed, DType::int64);
  if (std::ranges::count(seed.shape, 1) != seed.shape.rank()) {
    refuse(kSeed, " has shape ", seed.shape, ", but it must have one element");
  }
  require_aligned(kSeed, seed);
  problem.dropout = probability;
  problem.seed = static_cast<const std::uint64_t*>(seed.data);
}

void check_fp8_options(Problem& problem, const Inputs& inputs) {
  const AttentionOptions& options = inputs.options;
  const Argument k_name = inputs.paging != nullptr ? "k_cache" : "k";
  const Argument v_name = inputs.paging != nullptr ? "v_cache" : "v";
  const auto scaled = [&](Argument name, DType dtype) {
    return Scaled{name, dtype, problem.device, problem.batch, problem.kv_heads};
  };
  problem.q_scale = checked_fp8_scale("q_scale", options.q_scale, scaled("q", problem.q_dtype()));
  problem.k_scale =
      checked_fp8_scale("k_scale", options.k_scale, scaled(k_name, problem.kv_dtype()));
  problem.v_scale =
      checked_fp8_scale("v_scale", options.v_scale, scaled(v_name, problem.kv_dtype()));
  const auto is_given = [](const Fp8Scale& scale) { return scale.index() != 0; };
  if (problem.is_latent() && problem.k.data != nullptr && is_given(options.k_scale) &&
      !is_given(options.v_scale)) {
    refuse(v_name, " is a slice of ", k_name, ", so ", "k_scale"_arg, " must be given as ",
           "v_scale"_arg, " too");
  }
  if (problem.fp8 != device::Fp8::none && (drops(options) || problem.saves)) {
    refuse(drops(options) ? "dropout"_arg : "saved"_arg, " is given, but ", k_name,
           " has dtype e4m3, which is for inference only");
  }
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

std::span<const Option> option_table() { return kOptions; }

bool takes_option(CallKind call, std::string_view name) {
  const auto* option = std::ranges::find(kOptions, name, &Option::name);
  return option != kOptions.end() && (option->calls & call) != 0;
}

void check_packing(Problem& problem, const Packing& packing) {
  problem.cu_seqlens_q = checked_boundaries("cu_seqlens_q", packing.cu_seqlens_q, problem);
  problem.cu_seqlens_k = checked_boundaries("cu_seqlens_k", packing.cu_seqlens_k, problem);
  if (packing.cu_seqlens_k.shape != packing.cu_seqlens_q.shape) {
    refuse("cu_seqlens_k"_arg, " has shape ", packing.cu_seqlens_k.shape,
           ", but it must equal that of ", "cu_seqlens_q"_arg, ", ", packing.cu_seqlens_q.shape);
  }
  problem.batch = packing.cu_seqlens_q.shape[0] - 1;
  problem.max_seqlen_q = checked_hint("max_seqlen_q", packing.max_seqlen_q, problem.seq_q);
  problem.max_seqlen_k = checked_hint("max_seqlen_k", packing.max_seqlen_k, problem.seq_k);
}

void check_options(Problem& problem, const Inputs& inputs) {
  refuse_options_not_taken(inputs);
  const AttentionOptions& options = inputs.options;
  check_fp8_options(problem, inputs);
  fold_window(problem, options.causal, options.window);
  problem.scale = checked_scale(options.scale, problem.dim);
  if (options.softcap) problem.softcap = checked_softcap(*options.softcap);
  if (options.alibi_slopes) problem.alibi_slopes = checked_slopes(*options.alibi_slopes, problem);
  if (options.sinks) problem.sinks = checked_sinks(*options.sinks, problem);
  if (options.bias) problem.bias = checked_per_score("bias", *options.bias, problem);
  if (options.mask) problem.mask = checked_per_score("mask", *options.mask, problem);
  if (const auto* offset = std::get_if<std::int64_t>(&options.q_offset)) {
    problem.q_offset = checked_offset(*offset);
  } else if (const auto* offsets = std::get_if<ConstView>(&options.q_offset)) {
    problem.q_offsets = checked_offsets(*offsets, problem);
  }
  if (options.key_range) problem.key_range = checked_key_range(*options.key_range, problem);
  if (options.key_indices) check_key_indices(problem, *options.key_indices, options);
  if (drops(options)) check_dropout(problem, *options.dropout);
  problem.batch_invariant = options.batch_invariant;
  problem.scalars = scalars_of(problem);
  if (const auto* config = std::get_if<Config>(&options.config)) {
    check_config_fits(*config, problem);
  }
}

DType fp8_out_implied_by(const AttentionOptions& options) {
  const auto* config = std::get_if<Config>(&options.config);
  bool has_fp16 = config != nullptr && config->dtype() == DType::fp16;
  for_each_option<std::optional<ConstView>>(options, [&](const Option&, const auto& tensor) {
    has_fp16 = has_fp16 || (tensor && tensor->dtype == DType::fp16);
  });
  return has_fp16 ? DType::fp16 : DType::bf16;
}

void check_apart_from_options(Argument name, const ConstView& view, const Inputs& inputs) {
  const auto check = [&](const Option& option, const ConstView& tensor) {
    check_apart(name, view, option.name, tensor);
  };
  const AttentionOptions& options = inputs.options;
  for_each_option<std::optional<ConstView>>(options, [&](const Option& option, const auto& tensor) {
    if (tensor) check(option, *tensor);
  });
  const auto check_if_tensor = [&](const Option& option, const auto& value) {
    if (const auto* tensor = std::get_if<ConstView>(&value)) check(option, *tensor);
  };
  for_each_option<Offset>(options, check_if_tensor);
  for_each_option<Fp8Scale>(options, check_if_tensor);
  if (drops(options)) check_apart(name, view, kSeed, options.dropout->seed);
  if (inputs.packing != nullptr) for_each_option<ConstView>(*inputs.packing, check);
}

}  // namespace tileattn
