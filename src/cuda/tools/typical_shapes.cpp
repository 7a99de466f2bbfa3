#include "cuda/tools/typical_shapes.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "core/options.hpp"
#include "device/shared/variant.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

/// A word, and the option that it stands for. Two words of one option exclude each other.
struct Feature {
  std::string_view word;
  std::string_view option;
  void (*turn_on)(ProblemShape&);
};

constexpr auto kFeatures = std::to_array<Feature>({
    {"window", "window", [](ProblemShape& s) { s.lookback = s.seq_k - 1; }},  // in the same class
    {"softcap", "softcap", [](ProblemShape& s) { s.features.softcap = true; }},
    {"alibi", "alibi_slopes", [](ProblemShape& s) { s.features.alibi = true; }},
    {"sinks", "sinks", [](ProblemShape& s) { s.features.sinks = true; }},
    {"bias", "bias", [](ProblemShape& s) { s.features.bias = device::Bias::like_q; }},
    {"fp32_bias", "bias", [](ProblemShape& s) { s.features.bias = device::Bias::fp32; }},
    {"mask", "mask", [](ProblemShape& s) { s.features.mask = device::Mask::per_score; }},
    {"key_mask", "mask", [](ProblemShape& s) { s.features.mask = device::Mask::per_key; }},
    {"key_range", "key_range", [](ProblemShape& s) { s.has_key_range = true; }},
    {"varlen", "", [](ProblemShape& s) { s.features.batching = device::Batching::packed; }},
    {"dropout", "dropout", [](ProblemShape& s) { s.features.dropout = true; }},
    {"paged", "", [](ProblemShape& s) { s.features.paged = true; }},
    {"key_starts", "", [](ProblemShape& s) { s.features.paged = s.features.left_padded = true; }},
    {"batch_invariant", "batch_invariant", [](ProblemShape& s) { s.features.invariant = true; }},
    {"key_indices", "key_indices",
     [](ProblemShape& s) {
       s.features.sparse = true;
       s.top_k = s.seq_k;
     }},
    {"fp8_kv", "k_scale",
     [](ProblemShape& s) { s.features.fp8 = std::max(s.features.fp8, device::Fp8::kv); }},
    {"max_scores", "", [](ProblemShape& s) { s.features.max_scores = true; }},
});

std::string all_features() {
  std::string words;
  for (const Feature& feature : kFeatures) words += concat(words.empty() ? "" : ", ", feature.word);
  return words;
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

/// Null if there is none.
const Feature* feature_spelled(std::string_view text) {
  const auto* found = std::ranges::find(kFeatures, lower_case(text), [](const Feature& feature) {
    return letters_and_digits(feature.word);
  });
  return found == kFeatures.end() ? nullptr : found;
}

std::vector<const Feature*> parse_features(std::string_view combination) {
  const std::vector<std::string_view> words = split_words(combination);
  if (words.empty()) {
    refuse("features has \"", combination, "\", which names none of ", all_features());
  }
  std::vector<const Feature*> features;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const Feature* feature = feature_spelled(*word);
    if (feature == nullptr && word + 1 != words.end()) {  // a name in two parts
      feature = feature_spelled(concat(word[0], word[1]));
      if (feature != nullptr) ++word;
    }
    if (feature == nullptr) {
      refuse("features has \"", combination, "\", in which \"", *word, "\" is not one of ",
             all_features());
    }
    features.push_back(feature);
  }
  return features;
}

bool excludes(const Feature& one, const Feature& other) {
  if (other.option.empty()) return false;
  if (one.word == "fp8_kv" || one.word == "key_indices") return other.word == "dropout";
  if (one.word == "paged" || one.word == "key_starts")
    return !takes_option(kPagedCall, other.option);
  // key_range also stands for a tensor of offsets, which packed calls take.
  if (one.word == "varlen")
    return other.word != "key_range" && !takes_option(kPackedCall, other.option);
  return &one < &other && one.option == other.option;
}

}  // namespace

std::vector<ProblemClass> all_problem_classes() {
  using enum LengthClass;
  std::vector<ProblemClass> classes;
  for (const DType dtype : {DType::fp16, DType::bf16, DType::e4m3}) {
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
  const std::vector<const Feature*> features = parse_features(combination);
  for (const Feature* one : features) {
    for (const Feature* other : features) {
      if (!excludes(*one, *other)) continue;
      refuse("features has \"", combination, "\", but no call has both ", one->word, " and ",
             other->word);
    }
    one->turn_on(shape);
  }
  if (!shape.packed() && (shape.has_key_range || shape.features.paged)) {
    shape.features.batching = device::Batching::ranged;
  }
  return shape;
}

ProblemShape for_training(ProblemShape shape) {
  shape.features.saves = true;
  return shape;
}

ProblemShape backward_of(ProblemShape shape) {
  shape.is_backward = true;
  shape.features.max_scores = false;
  shape.wants_d_bias = shape.features.bias != device::Bias::none;
  shape.wants_d_sinks = shape.features.sinks;
  return shape;
}

}  // namespace tileattn::cuda
