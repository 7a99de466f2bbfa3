#include "cuda/variant.hpp"

#include <string_view>
#include <vector>

#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

using device::Batching;
using device::Bias;
using device::Mask;

/// ALiBi's slopes are divided by a scale that is left to the softmax, and must not overflow.
constexpr double kSmallestDeferredScale = 1e-12;

struct Setting {
  bool is_on;
  std::string_view word;
  std::string_view initialiser;
};

/// Those that are on, in the order of their declaration.
std::vector<Setting> settings_of(const device::Variant& variant) {
  std::vector<Setting> settings{
      {variant.causal, "causal", ".causal = true"},
      {variant.windowed, "window", ".windowed = true"},
      {variant.batching == Batching::ranged, "ranged", ".batching = Batching::ranged"},
      {variant.batching == Batching::packed, "packed", ".batching = Batching::packed"},
      {variant.paged, "paged", ".paged = true"},
      {variant.narrow, "narrow", ".narrow = true"},
      {variant.slim_values, "slim", ".slim_values = true"},
      {variant.scales_first, "anyscale", ".scales_first = true"},
      {variant.softcap, "softcap", ".softcap = true"},
      {variant.alibi, "alibi", ".alibi = true"},
      {variant.bias == Bias::like_q, "bias", ".bias = Bias::like_q"},
      {variant.bias == Bias::fp32, "widebias", ".bias = Bias::fp32"},
      {variant.mask == Mask::per_key, "keymask", ".mask = Mask::per_key"},
      {variant.mask == Mask::per_score, "mask", ".mask = Mask::per_score"},
      {variant.sinks, "sinks", ".sinks = true"},
      {variant.dropout, "dropout", ".dropout = true"},
      {variant.saves, "saving", ".saves = true"},
  };
  std::erase_if(settings, [](const Setting& setting) { return !setting.is_on; });
  return settings;
}

}  // namespace

Bias bias_kind(const Problem& problem) {
  if (!problem.bias) return Bias::none;
  return problem.bias.dtype == DType::fp32 ? Bias::fp32 : Bias::like_q;
}

Mask mask_kind(const Problem& problem) {
  if (!problem.mask) return Mask::none;
  return problem.mask.row_stride == 0 ? Mask::per_key : Mask::per_score;
}

bool scales_first(const Problem& problem) {
  return problem.scale < kSmallestDeferredScale && problem.softcap == 0 && !problem.bias;
}

Batching batching_of(const Problem& problem) {
  if (problem.packed()) return Batching::packed;
  return problem.ragged() ? Batching::ranged : Batching::dense;
}

device::Variant variant_for(const Problem& problem, const Config& config) {
  device::Variant variant = variant_for(problem, config.family(), config.d_head());
  variant.saves = problem.saves();
  return variant;
}

device::Variant variant_for(const Problem& problem, Family family, int d_head) {
  device::Variant variant{
      .causal = problem.causal,
      .windowed = problem.lookback.has_value(),
      .batching = batching_of(problem),
      .paged = problem.paged(),
      .slim_values = d_head == 192 && problem.dim_v <= device::kSlimValueColumns,
      .scales_first = scales_first(problem),
      .softcap = problem.softcap != 0,
      .alibi = static_cast<bool>(problem.alibi_slopes),
      .bias = bias_kind(problem),
      .mask = mask_kind(problem),
      .sinks = static_cast<bool>(problem.sinks),
      .dropout = problem.seed != nullptr};
  if (family == Family::ampere) {  // TMA fills up narrow tiles by itself
    variant.narrow = problem.dim != d_head || problem.dim_v != device::value_width(d_head, variant);
  } else if (problem.ragged()) {
    variant.windowed = true;  // a sequence's first block may begin before it
  }
  return variant;
}

std::string words_of(const device::Variant& variant) {
  std::string words;
  for (const Setting& setting : settings_of(variant)) words += concat(setting.word, '_');
  return words;
}

std::string cpp_literal(const device::Variant& variant) {
  std::string members;
  for (const Setting& setting : settings_of(variant)) members += concat(setting.initialiser, ", ");
  return concat("Variant{", members, "}");
}

}  // namespace tileattn::cuda
