#include "cuda/tools/typical_shapes.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "device/shared/head_dims.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

constexpr std::array<std::string_view, 12> kFeatures = {
    "window", "softcap",  "alibi",     "sinks",  "bias",    "fp32_bias",
    "mask",   "key_mask", "key_range", "varlen", "dropout", "paged"};

constexpr std::array<std::pair<std::string_view, std::string_view>, 12> kExclusions = {
    {{"bias", "fp32_bias"},
     {"mask", "key_mask"},
     {"varlen", "bias"},
     {"varlen", "fp32_bias"},
     {"varlen", "mask"},
     {"varlen", "key_mask"},
     {"paged", "bias"},
     {"paged", "fp32_bias"},
     {"paged", "mask"},
     {"paged", "key_mask"},
     {"paged", "key_range"},
     {"paged", "dropout"}}};

std::string all_features() {
  std::string names;
  for (const std::string_view name : kFeatures) names += concat(names.empty() ? "" : ", ", name);
  return names;
}

std::vector<std::string_view> split_words(std::string_view text) {
  constexpr std::string_view kSeparators = "+,;:/|&-_ \t\r\n";
  std::vector<std::string_view> words;
  for (std::size_t start = text.find_first_not_of(kSeparators); start != text.npos;) {
    const std::size_t end = text.find_first_of(kSeparators, start);
    words.push_back(text.substr(start, end - start));
    start = text.find_first_not_of(kSeparators, end);
  }
  return words;
}

/// Empty if there is none.
std::string_view feature_spelled(std::string_view text) {
  const auto found = std::ranges::find(kFeatures, lower_case(text), letters_and_digits);
  return found == kFeatures.end() ? "" : *found;
}

std::vector<std::string_view> parse_features(std::string_view combination) {
  const std::vector<std::string_view> words = split_words(combination);
  if (words.empty()) {
    refuse("features has \"", combination, "\", which names none of ", all_features());
  }
  std::vector<std::string_view> features;
  for (auto word = words.begin(); word != words.end(); ++word) {
    std::string_view feature = feature_spelled(*word);
    if (feature.empty() && word + 1 != words.end()) {  // a name in two parts
      feature = feature_spelled(concat(word[0], word[1]));
      if (!feature.empty()) ++word;
    }
    if (feature.empty()) {
      refuse("features has \"", combination, "\", in which \"", *word, "\" is not one of ",
             all_features());
    }
    features.push_back(feature);
  }
  return features;
}

}  // namespace

std::vector<ProblemClass> all_problem_classes() {
  using enum LengthClass;
  std::vector<ProblemClass> classes;
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    for (int d = device::native_head_dim(1); d != 0; d = device::native_head_dim(d + 1)) {
      for (const bool causal : {false, true}) {
        for (const LengthClass lengths : {brief, medium, lengthy}) {
          classes.push_back({dtype, d, causal, lengths});
        }
      }
    }
  }
  return classes;
}

ProblemShape with_features(ProblemShape shape, std::string_view combination) {
  const std::vector<std::string_view> features = parse_features(combination);
  const auto has = [&](std::string_view name) { return std::ranges::count(features, name) > 0; };
  for (const auto& [one, other] : kExclusions) {
    if (has(one) && has(other)) {
      refuse("features has \"", combination, "\", but no call has both ", one, " and ", other,
             "; give each its own entry");
    }
  }
  device::Variant& on = shape.features;
  if (has("window")) shape.lookback = shape.seq_k - 1;  // which leaves the class as it is
  shape.has_key_range = has("key_range");
  on.softcap = has("softcap");
  on.alibi = has("alibi");
  on.sinks = has("sinks");
  on.dropout = has("dropout");
  on.paged = has("paged");
  if (has("bias")) on.bias = device::Bias::like_q;
  if (has("fp32_bias")) on.bias = device::Bias::fp32;
  if (has("mask")) on.mask = device::Mask::per_score;
  if (has("key_mask")) on.mask = device::Mask::per_key;
  if (shape.has_key_range || on.paged) on.batching = device::Batching::ranged;
  if (has("varlen")) on.batching = device::Batching::packed;
  return shape;
}

ProblemShape for_training(ProblemShape shape) {
  shape.features.saves = true;
  return shape;
}

ProblemShape backward_of(ProblemShape shape) {
  shape.is_backward = true;
  shape.wants_d_bias = shape.features.bias != device::Bias::none;
  shape.wants_d_sinks = shape.features.sinks;
  return shape;
}

}  // namespace tileattn::cuda
