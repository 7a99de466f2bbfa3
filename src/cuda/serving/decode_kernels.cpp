#include "cuda/serving/decode_kernels.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>

#include "cuda/common/problem_class.hpp"
#include "cuda/kernel_source.hpp"
#include "cuda/kernel_table.hpp"
#include "cuda/variant.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

using device::DecodeConfig;

struct DecodeKey {
  DecodeConfig config;
  device::Variant variant;
  int gpu = 0;

  friend bool operator==(const DecodeKey&, const DecodeKey&) = default;

  [[nodiscard]] std::size_t hash() const { return config.d_head + config.heads + gpu; }

  [[nodiscard]] std::string words() const {
    return concat(words_of(variant), config.has_fixed_splits ? "invariant_" : "",
                  word_of(config.element));
  }
};

/// Dense tensors promise a sample the same bits in any batch.
bool has_fixed_splits(const Problem& problem) {
  return problem.batch_invariant || !problem.paged();
}

device::Variant decoding_variant(const Problem& problem) {
  device::Variant variant = variant_for(problem, Family::ampere, d_head_of(problem));
  if (variant.mask != device::Mask::none) variant.mask = device::Mask::per_score;
  if (!problem.paged()) {  // these cost next to nothing here, so fewer kernels serve all calls
    variant.causal = true;
    variant.batching = device::Batching::ranged;
  }
  return variant;
}

DecodeKey decoding_key(const Problem& problem, int gpu = 0) {
  return {decode_config(problem), decoding_variant(problem), gpu};
}

/// KvSplits look alike, whatever the tiles and the masks that made them.
DecodeKey combining_key(const Problem& problem, int gpu = 0) {
  return {{.element = element_of(problem), .has_fixed_splits = has_fixed_splits(problem)},
          {.batching = decoding_variant(problem).batching,
           .paged = problem.paged() && problem.packed()},
          gpu};
}

runtime::KernelSource decoding_source(const DecodeKey& key) {
  const auto& [element, d_head, rows, heads, is_fixed] = key.config;
  return instantiate(
      concat("tileattn_decode_", key.words(), '_', d_head, '_', rows, '_', heads), "decode",
      concat("Decode<DecodeConfig{Element::", word_of(element), ", ", d_head, ", ", rows, ", ",
             heads, ", ", std::boolalpha, is_fixed, "}, ", cpp_literal(key.variant), '>'));
}

runtime::KernelSource combining_source(const DecodeKey& key) {
  return instantiate(concat("tileattn_combine_pieces_", key.words()), "combine_pieces",
                     concat("Combine<Element::", word_of(key.config.element), ", ", std::boolalpha,
                            key.config.has_fixed_splits, ", ", cpp_literal(key.variant), '>'));
}

}  // namespace

int most_decoded(const Problem& problem) {
  constexpr int kWidestHead = 256;  // whose output a warp's registers hold
  return d_head_of(problem) <= kWidestHead ? 8 : 0;
}

DecodeConfig decode_config(const Problem& problem) {
  const std::uint64_t most_heads =
      differs_by_head(decoding_variant(problem)) ? 8 : DecodeConfig::kMostRows;
  const std::uint64_t group = problem.heads / problem.kv_heads;
  const auto heads = static_cast<int>(std::min(std::bit_ceil(group), most_heads));
  // A warp's rows decide together when to rescale, so their number shows in the bits. A request on
  // a cache may also come in a packed batch.
  const bool is_like_packed = problem.packed() || (problem.paged() && problem.batch_invariant);
  const bool needs_few_rows = !is_like_packed && heads * problem.seq_q <= 8;
  return {.element = element_of(problem),
          .d_head = d_head_of(problem),
          .rows = needs_few_rows ? 8 : DecodeConfig::kMostRows,
          .heads = heads,
          .has_fixed_splits = has_fixed_splits(problem)};
}

// Four warps keep an SM's share of the memory busy. More would only leave more pieces.
int blocks_per_sm(const DecodeConfig& config, const runtime::Gpu& gpu) {
  return std::clamp(gpu.shared_bytes_per_sm / (config.shared_bytes() + 1024), 1,
                    4 / config.warps());
}

const runtime::Kernel& decode_kernel(const Problem& problem, const runtime::Gpu& gpu) {
  static KernelTable<DecodeKey> kernels;
  const DecodeKey key = decoding_key(problem, gpu.index);
  return kernels.find_or_load(key, [&] {
    // With room for one block more, some SMs would get it while others are still busy.
    const int crowding = gpu.shared_bytes_per_sm / (blocks_per_sm(key.config, gpu) + 1);
    return runtime::Kernel(gpu, decoding_source(key), 32 * key.config.warps(),
                           std::max(key.config.shared_bytes(), crowding));
  });
}

const runtime::Kernel& combining_kernel(const Problem& problem, const runtime::Gpu& gpu) {
  static KernelTable<DecodeKey> kernels;
  const DecodeKey key = combining_key(problem, gpu.index);
  return kernels.find_or_load(key, [&] {
    return runtime::Kernel(gpu, combining_source(key), device::DecodeArguments::kCombiningThreads,
                           0);
  });
}

std::vector<runtime::KernelSource> decode_sources(Problem problem) {
  std::vector<runtime::KernelSource> sources;
  problem.kv_heads = 1;
  for (const bool is_invariant : {false, true}) {
    problem.batch_invariant = is_invariant;
    add_once(sources, combining_source(combining_key(problem)));
    for (problem.heads = 1; problem.heads <= DecodeConfig::kMostRows; problem.heads *= 2) {
      for (const int tokens : {1, most_decoded(problem)}) {
        problem.seq_q = tokens;
        add_once(sources, decoding_source(decoding_key(problem)));
      }
    }
  }
  return sources;
}

}  // namespace tileattn::cuda
