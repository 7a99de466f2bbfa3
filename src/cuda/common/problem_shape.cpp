#include "cuda/common/problem_shape.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <utility>

#include "core/describe.hpp"
#include "device/shared/forward_arguments.hpp"
#include "device/shared/variant.hpp"

namespace tileattn::cuda {
namespace {

/// The longest of the first two classes, and a typical one of the last.
constexpr std::array kClassLengths = {64, 1024, 8192};

device::Variant features_of(const Problem& problem) {
  using device::Batching, device::Bias, device::Mask;
  const Batching unpacked = problem.ragged() ? Batching::ranged : Batching::dense;
  const Bias bias = problem.bias.dtype == DType::fp32 ? Bias::fp32 : Bias::like_q;
  const Mask mask = problem.mask.row_stride == 0 ? Mask::per_key : Mask::per_score;
  return {.causal = problem.causal,
          .batching = problem.packed() ? Batching::packed : unpacked,
          .paged = problem.paged(),
          .left_padded = static_cast<bool>(problem.cache.starts),
          .scales_first = problem.scales_first(),
          .softcap = problem.softcap != 0,
          .alibi = static_cast<bool>(problem.alibi_slopes),
          .bias = problem.bias ? bias : Bias::none,
          .mask = problem.mask ? mask : Mask::none,
          .score_mod = problem.score_mod != nullptr,
          .mask_mod = problem.mask_mod != nullptr,
          .sinks = static_cast<bool>(problem.sinks),
          .dropout = problem.seed != nullptr,
          .saves = problem.saves,
          .max_scores = problem.max_scores.data != nullptr,
          .invariant = problem.batch_invariant,
          .sparse = problem.top_k.has_value(),
          .fp8 = problem.fp8};
}

const Program* program_of(const Function::Body* function) {
  return function != nullptr ? function->program : nullptr;
}

}  // namespace

std::size_t ProblemShape::hash() const {
  std::size_t hash = 0;
  for (const std::int64_t field :
       {batch, seq_q, seq_k, heads, dim, top_k, longest_q(), lookback.value_or(-1),
        std::int64_t{features.causal}, std::int64_t{features.invariant},
        std::int64_t{has_workspace}, std::int64_t{is_backward}}) {
    hash = (hash + field) * 0x9e3779b97f4a7c15;
  }
  return hash >> 32;
}

std::int64_t ProblemShape::key_bytes() const {
  return (dim + (is_latent ? 0 : dim_v)) * size_of(has_fp8_keys() ? DType::e4m3 : dtype);
}

int ProblemShape::fewest_widening_queries() const {
  constexpr std::int64_t kFewestRows = 768;  // that read a key, to pay for its copy
  return static_cast<int>(device::ceil_div(kFewestRows, group()));
}

std::int64_t ProblemShape::widened_keys() const {
  constexpr std::int64_t kMostBytes = 256 << 20;
  constexpr std::int64_t kLargestBlock = 256;
  if (features.fp8 != device::Fp8::kv || !has_workspace || seq_k == 0 || is_wide() ||
      features.sparse)
    return 0;
  const int fewest = fewest_widening_queries();
  const std::int64_t queries = std::min(longest_q(), packed() ? seq_q - batch + 1 : seq_q);
  if (queries < fewest || (features.causal && lookback && *lookback + lookahead < fewest)) return 0;
  const std::int64_t sequences = packed() ? std::min(batch, seq_q / fewest) : batch;
  const std::int64_t keys = packed() && !features.paged ? seq_k : sequences * seq_k;
  const std::int64_t most = kMostBytes / (2 * key_bytes() * kv_heads);
  return most < kLargestBlock ? 0 : std::min(keys + sequences * kLargestBlock, most);
}

ProblemShape ProblemShape::padded() const {
  const std::int64_t step = has_fp8_keys() ? device::kChunkBytes : device::kHeadDimStep;
  ProblemShape shape = *this;
  shape.dim = device::round_up(dim, step);
  shape.dim_v = device::round_up(dim_v, step);
  return shape;
}

int ProblemShape::d_head() const { return device::native_head_dim(std::max(dim, dim_v)); }

device::Variant ProblemShape::variant() const {
  device::Variant variant = features;
  variant.windowed = lookback.has_value();
  variant.slim_values = d_head() == 192 && dim_v <= device::kSlimValueColumns;
  variant.invariant &= !is_backward;
  variant.sinks &= !is_backward;  // they are in the LSE
  return variant;
}

device::Variant ProblemShape::checked_variant() const {
  device::Variant checked = variant();
  checked.narrow = dim != d_head() || dim_v != device::value_width(d_head(), checked);
  return checked;
}

ProblemShape shape_of(const Problem& problem) {
  ProblemShape shape{
      .dtype = problem.dtype,
      .batch = problem.batch,
      .seq_q = problem.seq_q,
      .seq_k = problem.seq_k,
      .heads = problem.heads,
      .kv_heads = problem.kv_heads,
      .dim = problem.dim,
      .dim_v = problem.dim_v,
      .max_seqlen_q = problem.max_seqlen_q,
      .max_seqlen_k = problem.max_seqlen_k,
      .lookback = problem.lookback,
      .lookahead = problem.lookahead,
      .top_k = problem.top_k.value_or(0),
      .features = features_of(problem),
      .programs = {program_of(problem.score_mod), program_of(problem.mask_mod)},
      .has_fine_blocks = problem.block_size.keys < BlockSize{}.keys,
      .is_top_left = problem.q_offset == 0,
      .has_key_range = static_cast<bool>(problem.key_range),
      .has_workspace = problem.workspace != nullptr,
      .has_tma_strides = suits_tma(problem.q) && suits_tma(problem.k) && suits_tma(problem.v),
      .has_numbered_rows = (!problem.paged() && problem.fp8 != device::Fp8::kv && !problem.top_k) ||
                           scattered_cache(problem).has_value(),
      .has_aligned_pages = problem.cache.pages > 0 && has_whole_runs(problem)};
  const Program* const mask = shape.programs.mask;
  shape.masks_by_batch = mask != nullptr ? mask->uses(Op::batch) : problem.mask.batch_stride != 0;
  shape.masks_by_head = mask != nullptr ? mask->uses(Op::head) : problem.mask.head_stride != 0;
  for (const std::int64_t stride : {problem.mask.batch_stride, problem.mask.head_stride,
                                    problem.mask.row_stride, problem.mask.key_stride})
    shape.has_small_mask &= std::in_range<int>(stride);
  if (problem.paged()) shape.max_seqlen_q = shape.longest_in_paged_batch();
  shape.is_latent = problem.k.data != nullptr && problem.is_latent() && shape.may_be_latent();
  return shape;
}

ProblemShape shape_of(const BackwardProblem& problem) {
  ProblemShape shape = shape_of(static_cast<const Problem&>(problem));
  shape.features.saves = shape.is_latent = false;
  shape.has_tma_strides &= suits_tma(problem.d_out);
  shape.is_backward = true;
  shape.is_deterministic = problem.deterministic;
  shape.wants_d_bias = static_cast<bool>(problem.d_bias);
  shape.wants_d_sinks = static_cast<bool>(problem.d_sinks);
  for (const auto& gradient : problem.d_captured) shape.captured_entries += entries_of(gradient);
  shape.batch_shares_bias = problem.bias && problem.bias.batch_stride == 0;
  if (const SummedGradient& d_bias = problem.d_bias) {
    shape.d_bias_sums = {d_bias.batch_stride == 0, d_bias.head_stride == 0, d_bias.row_stride == 0,
                         d_bias.key_stride == 0};
  }
  return shape;
}

std::int64_t entries_of(const std::optional<View>& view) {
  if (!view) return 0;
  return std::accumulate(view->shape.begin(), view->shape.end(), std::int64_t{1},
                         std::multiplies{});
}

bool suits_tma(const Rows<const void>& rows) {
  const std::int64_t strides = rows.batch_stride | rows.row_stride | rows.head_stride;
  return static_cast<std::uint64_t>(strides) >> 39 == 0;
}

bool has_whole_runs(const Problem& problem) {
  const Cache& cache = problem.cache;
  const bool may_straddle = cache.starts && problem.seq_k > cache.page_size;
  return !cache.table || (cache.page_size % device::kPageRun == 0 && !may_straddle);
}

std::optional<device::ScatteredCache> scattered_cache(const Problem& problem) {
  const Cache cache =
      problem.paged() ? problem.cache : Cache{.pages = problem.batch, .page_size = problem.seq_k};
  const std::int64_t size = size_of(problem.kv_dtype());
  const auto steps_of = [&](const Rows<const void>& rows) {
    const std::int64_t page = cache.pages > 1 ? rows.batch_stride : 0;
    const std::int64_t row = cache.page_size > 1 ? rows.row_stride : 0;
    const std::int64_t unit = std::max<std::int64_t>(std::gcd(page, row), 1);
    return std::array{page / unit, row / unit, unit * size};
  };
  const auto [page, row, k_unit] = steps_of(problem.k);
  const auto [v_page, v_row, v_unit] = steps_of(problem.v);
  const double numbers = static_cast<double>(cache.pages) * static_cast<double>(page) +
                         static_cast<double>(cache.page_size) * static_cast<double>(row);
  if (page != v_page || row != v_row || std::min(page, row) < 0 || numbers >= 0x1p31 ||
      std::max(k_unit, v_unit) >> 32 != 0) {
    return std::nullopt;
  }
  const auto rows_of = [&](const Rows<const void>& rows, std::int64_t unit) {
    return device::ScatteredRows{static_cast<const char*>(rows.data), rows.head_stride * size,
                                 static_cast<device::u32>(unit)};
  };
  return device::ScatteredCache{rows_of(problem.k, k_unit), rows_of(problem.v, v_unit),
                                static_cast<int>(page), static_cast<int>(row)};
}

ProblemClass class_of(const ProblemShape& shape) {
  std::int64_t length = std::min(shape.longest_q(), shape.longest_k());
  if (shape.features.causal && shape.lookback) {
    length = std::min(length, *shape.lookback + 1 + shape.lookahead);
  }
  const auto lengths = std::ranges::count_if(std::span(kClassLengths).first(2),
                                             [&](int longest) { return length > longest; });
  return {shape.q_dtype(), shape.d_head(), shape.features.causal,
          static_cast<LengthClass>(lengths)};
}

ProblemShape typical_shape(const ProblemClass& kind) {
  const int length = kClassLengths.at(static_cast<int>(kind.lengths));
  const bool is_fp8 = kind.dtype == DType::e4m3;
  return {.dtype = is_fp8 ? DType::bf16 : kind.dtype,
          .seq_q = length,
          .seq_k = length,
          .dim = kind.d_head,
          .dim_v = device::value_width(kind.d_head, {}),
          .features = {.causal = kind.causal, .fp8 = is_fp8 ? device::Fp8::qkv : device::Fp8::none},
          .is_typical = true};
}

}  // namespace tileattn::cuda
