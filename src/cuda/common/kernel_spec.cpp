#include "cuda/common/kernel_spec.hpp"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <utility>
#include <vector>

#include "core/config/fields.hpp"
#include "core/describe.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

using device::Batching;
using device::Bias;
using device::Fp8;
using device::Mask;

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
      {variant.left_padded, "leftpad", ".left_padded = true"},
      {variant.narrow, "narrow", ".narrow = true"},
      {variant.slim_values, "slim", ".slim_values = true"},
      {variant.scales_first, "anyscale", ".scales_first = true"},
      {variant.softcap, "softcap", ".softcap = true"},
      {variant.alibi, "alibi", ".alibi = true"},
      {variant.bias == Bias::like_q, "bias", ".bias = Bias::like_q"},
      {variant.bias == Bias::fp32, "widebias", ".bias = Bias::fp32"},
      {variant.mask == Mask::per_key, "keymask", ".mask = Mask::per_key"},
      {variant.mask == Mask::per_score, "mask", ".mask = Mask::per_score"},
      {variant.score_mod, "scoremod", ".score_mod = true"},
      {variant.mask_mod, "maskmod", ".mask_mod = true"},
      {variant.listed, "listed", ".listed = true"},
      {variant.sinks, "sinks", ".sinks = true"},
      {variant.dropout, "dropout", ".dropout = true"},
      {variant.saves, "saving", ".saves = true"},
      {variant.max_scores, "maxscores", ".max_scores = true"},
      {variant.invariant, "invariant", ".invariant = true"},
      {variant.folded, "folded", ".folded = true"},
      {variant.scattered, "scattered", ".scattered = true"},
      {variant.latent, "latent", ".latent = true"},
      {variant.sparse, "sparse", ".sparse = true"},
      {variant.long_rows, "long", ".long_rows = true"},
      {variant.fp8 == Fp8::kv, "fp8kv", ".fp8 = Fp8::kv"},
      {variant.fp8 == Fp8::qkv, "fp8", ".fp8 = Fp8::qkv"},
      {variant.scaled, "scaled", ".scaled = true"},
      {variant.writes_fp16, "half", ".writes_fp16 = true"},
  };
  std::erase_if(settings, [](const Setting& setting) { return !setting.is_on; });
  return settings;
}

std::string variant_literal(const device::Variant& variant) {
  std::string members;
  for (const Setting& setting : settings_of(variant)) members += concat(setting.initialiser, ", ");
  return concat("Variant{", members, "}");
}

std::string config_literal(const KernelSpec& spec) {
  if (spec.config) return cpp_literal(*spec.config);
  std::string literal = concat("Element::", spec.dtype.value_or(DType::fp16));
  std::string pending;  // zeros at the end are left out
  for (const int field : spec.tiles) {
    pending += concat(", ", field);
    if (field != 0) literal += std::exchange(pending, {});
  }
  return literal;
}

struct LoadedKernel {
  KernelSpec spec;
  int gpu;
  runtime::Kernel kernel;
  LoadedKernel* next;
};

/// Looking a kernel up takes no lock, so a thread that is compiling never holds up another, and a
/// fork cannot leave the cache locked.
std::atomic<LoadedKernel*>& bucket_of(const KernelSpec& spec) {
  static std::array<std::atomic<LoadedKernel*>, 251> buckets{};
  return buckets[spec.hash() % buckets.size()];
}

}  // namespace

std::string words_of(const device::Variant& variant) {
  std::string words;
  for (const Setting& setting : settings_of(variant)) words += concat(setting.word, '_');
  return words;
}

std::size_t KernelSpec::hash() const {
  return reinterpret_cast<std::uintptr_t>(kind) + shared_bytes + threads + int{variant.causal} +
         2 * static_cast<std::size_t>(variant.batching);
}

std::string KernelSpec::name() const {
  std::string name = concat("tileattn_", kind->name, '_', words_of(variant), kind->tag);
  if (config) {
    const std::string text = config->str();
    for (const char letter : text.substr(text.find('('))) {
      const bool is_kept = std::isalnum(static_cast<unsigned char>(letter)) != 0;
      if (is_kept || name.back() != '_') name += is_kept ? letter : '_';
    }
  }
  if (dtype) name += name_of(*dtype);
  for (const int field : tiles) {
    if (field != 0) name += concat('_', field);
  }
  if (name.back() == '_') name.pop_back();
  return name;
}

runtime::KernelSource KernelSpec::source() const {
  std::string type(kind->type);
  const auto fill_in = [&](std::string_view blank, std::string_view text) {
    if (const std::size_t at = type.find(blank); at != type.npos)
      type.replace(at, blank.size(), text);
  };
  fill_in("$variant", variant_literal(variant));
  fill_in("$config", config_literal(*this));
  if (dtype) fill_in("$dtype", name_of(*dtype));

  std::string text = concat("#include \"device/kernels/", kind->header, "\"\n");
  if (config) text += concat("#include \"tileattn/", name_of(config->family()), "_config.hpp\"\n");
  if (programs) {
    text += source_of(programs);
    type = concat("WithFunctions<", type, ", ", programs.words(), ">");
  }
  text += concat("using namespace tileattn::device;\nusing Kernel = ", type, ";\n");
  if (programs) {
    text +=
        "__forceinline__ const FunctionArguments& tileattn::device::functions_of(\n"
        "    const ForwardProblem& problem) {\n  return Kernel::behind(problem);\n}\n";
  }
  return {name(), concat(text, "TILEATTN_KERNEL(", name(), ", Kernel)\n")};
}

const runtime::Kernel* KernelSpec::find(const runtime::Gpu& gpu) const {
  for (const LoadedKernel* entry = bucket_of(*this).load(); entry != nullptr; entry = entry->next) {
    if (entry->gpu == gpu.index && entry->spec == *this) return &entry->kernel;
  }
  return nullptr;
}

// Two threads that miss at once both load; either kernel serves.
const runtime::Kernel& KernelSpec::load(const runtime::Gpu& gpu) const {
  if (const runtime::Kernel* found = find(gpu)) return *found;
  std::atomic<LoadedKernel*>& head = bucket_of(*this);
  auto* entry = new LoadedKernel{
      *this, gpu.index, {gpu, source(), threads, shared_bytes, needs_l1}, head.load()};
  while (!head.compare_exchange_weak(entry->next, entry)) {
  }
  return entry->kernel;
}

}  // namespace tileattn::cuda
