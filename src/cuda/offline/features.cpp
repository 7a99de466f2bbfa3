#include "cuda/offline/features.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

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

constexpr std::uint64_t kSeed = 0;

Strided stand_in(DType dtype, std::int64_t row_stride = 0) {
  return {.data = &kFeatures, .dtype = dtype, .row_stride = row_stride};  // never read
}

}  // namespace

Problem sample_of(const ProblemClass& kind) {
  const int length = kind.lengths == LengthClass::brief    ? 64
                     : kind.lengths == LengthClass::medium ? 1024
                                                           : 8192;
  Problem sample;
  sample.dtype = kind.dtype;
  sample.causal = kind.causal;
  sample.batch = sample.heads = sample.kv_heads = 1;
  sample.seq_q = sample.seq_k = length;
  sample.dim = sample.dim_v = kind.d_head;
  return sample;
}

Problem for_training(Problem sample) {
  static device::RowSum never_written;
  sample.row_sums.data = &never_written;
  return sample;
}

Problem with_features(Problem sample, std::string_view combination) {
  const std::vector<std::string_view> features = parse_features(combination);
  const auto has = [&](std::string_view name) { return std::ranges::count(features, name) > 0; };
  for (const auto& [one, other] : kExclusions) {
    if (has(one) && has(other)) {
      refuse("features has \"", combination, "\", but no call has both ", one, " and ", other,
             "; give each its own entry");
    }
  }
  if (has("window")) sample.lookback = sample.seq_k - 1;  // which leaves the class as it is
  if (has("softcap")) sample.softcap = 1;
  if (has("alibi")) sample.alibi_slopes = stand_in(DType::fp32);
  if (has("sinks")) sample.sinks = stand_in(DType::fp32);
  if (has("bias")) sample.bias = stand_in(sample.dtype, sample.seq_k);
  if (has("fp32_bias")) sample.bias = stand_in(DType::fp32, sample.seq_k);
  if (has("mask")) sample.mask = stand_in(DType::boolean, sample.seq_k);
  if (has("key_mask")) sample.mask = stand_in(DType::boolean);
  if (has("key_range")) sample.key_range = stand_in(DType::int32);
  if (has("varlen")) sample.cu_seqlens_q = sample.cu_seqlens_k = stand_in(DType::int32);
  if (has("paged")) {
    sample.cache = {.lengths = stand_in(DType::int32), .pages = 1, .page_size = sample.seq_k};
  }
  if (has("dropout")) {
    sample.dropout = 0.5;
    sample.seed = &kSeed;
  }
  return sample;
}

}  // namespace tileattn::cuda
