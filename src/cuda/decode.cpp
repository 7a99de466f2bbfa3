#include "cuda/decode.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>

#include "core/text.hpp"
#include "cuda/backward_arguments.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/kernel_table.hpp"
#include "cuda/variant.hpp"
#include "device/shared/decode_arguments.hpp"

namespace tileattn::cuda {
namespace {

using device::DecodeArguments;
using device::DecodeConfig;
using std::int64_t;

DecodeConfig decode_config(const Problem& problem) {
  const std::uint64_t most_heads = problem.alibi_slopes || problem.sinks ? 8 : DecodeConfig::kRows;
  const std::uint64_t group = problem.heads / problem.kv_heads;
  return {element_of(problem), d_head_of(problem),
          static_cast<int>(std::min(std::bit_ceil(group), most_heads))};
}

struct DecodeKernel {
  static DecodeKernel that_decodes(const Problem& problem, int card = 0) {
    const DecodeConfig config = decode_config(problem);
    device::Variant variant = variant_for(problem, Family::ampere, config.d_head);
    variant.narrow = false;  // it checks every column
    return {false, config, variant, card};
  }

  static DecodeKernel that_combines(const Problem& problem, int card = 0) {
    return {true, decode_config(problem), {.batching = batching_of(problem), .paged = true}, card};
  }

  [[nodiscard]] runtime::KernelSource source() const {
    const std::string_view file = combines ? "combine_pieces" : "decode";
    const std::string_view element = config.element == device::Element::fp16 ? "fp16" : "bf16";
    const std::string name = concat("tileattn_", file, '_', words_of(variant), element, '_',
                                    config.d_head, '_', config.heads);
    return {name, concat("#include \"device/kernels/", file, ".cuh\"\n",
                         "using namespace tileattn::device;\n", "using Kernel = ",
                         combines ? "CombinePieces" : "Decode", "<DecodeConfig{Element::", element,
                         ", ", config.d_head, ", ", config.heads, "}, ", cpp_literal(variant),
                         ">;\n", "TILEATTN_KERNEL(", name, ", Kernel)\n")};
  }

  [[nodiscard]] const runtime::Kernel& loaded() const {
    static KernelTable<DecodeKernel> kernels;
    return kernels.find_or_load(*this, [&] {
      const int threads = combines ? DecodeArguments::kCombiningThreads : 32 * config.warps();
      const int sums_bytes = threads / 32 * (config.d_head + 4) * int{sizeof(float)};
      return runtime::Kernel(runtime::card(card), source(), threads,
                             combines ? sums_bytes : config.shared_bytes());
    });
  }

  [[nodiscard]] std::size_t hash() const { return config.d_head + config.heads + card; }
  friend bool operator==(const DecodeKernel&, const DecodeKernel&) = default;

  bool combines;
  DecodeConfig config;
  device::Variant variant;
  int card;
};

/// What follows from the shapes. The lengths are known only on the card.
struct DecodePlan {
  DecodePlan(const Problem& problem, const runtime::Card& card) : config(decode_config(problem)) {
    const int64_t tokens = std::min<int64_t>(problem.seq_q, most_decoded(problem));
    slot_tokens = std::min<int64_t>(tokens, config.tokens());
    units_per_request = device::ceil_div<int64_t>(tokens, config.tokens());
    group_tiles = device::ceil_div<int64_t>(problem.heads / problem.kv_heads, config.heads);
    team_size = problem.kv_heads * group_tiles;

    const int64_t units = problem.batch * units_per_request;
    const int64_t unit_steps =
        std::max<int64_t>(device::ceil_div<int64_t>(problem.seq_k, config.keys()), 1);
    const int64_t per_unit =
        std::max({unit_steps, problem.heads, int64_t{device::kMostFixedPieces}});
    if (static_cast<double>(units) * static_cast<double>(per_unit) >= 0x1p30) {
      refuse("q has ", problem.batch, " requests of ", problem.heads, " heads and up to ",
             problem.seq_k, " keys, which is too much for one GPU call; split the batch");
    }
    const int blocks_per_sm =
        std::clamp(card.shared_bytes_per_sm / (config.shared_bytes() + 1024), 1, 2);
    const int64_t warps = int64_t{card.sm_count} * blocks_per_sm * config.warps();
    teams = std::clamp<int64_t>(
        warps / team_size, 1, device::ceil_div<int64_t>(units * unit_steps, device::kFewestSteps));

    const int64_t slots =
        problem.batch_invariant ? units * device::kMostFixedPieces : units + teams;
    slots_at =
        device::round_up<int64_t>(units * int64_t{sizeof(device::Pieces)}, device::kChunkBytes);
    bytes = slots_at +
            slots * slot_tokens * problem.heads * (problem.dim_v + 4) * int64_t{sizeof(float)};
  }

  DecodeConfig config;
  int64_t slot_tokens;
  int64_t units_per_request;
  int64_t group_tiles;
  int64_t team_size;
  int64_t teams;
  int64_t slots_at;
  int64_t bytes;
};

}  // namespace

int most_decoded(const Problem& problem) {
  constexpr int kWidestHead = 256;  // whose output a warp's registers hold
  return d_head_of(problem) <= kWidestHead ? 8 : 0;
}

bool may_decode(const Problem& problem) {
  return problem.batch > 0 && (problem.packed() ? 1 : problem.seq_q) <= most_decoded(problem);
}

std::size_t decode_workspace_bytes(const Problem& problem, const runtime::Card& card) {
  return DecodePlan(problem, card).bytes;
}

void launch_decode(const Problem& problem, std::byte* workspace, const runtime::Card& card,
                   void* stream) {
  const DecodePlan plan(problem, card);
  const DecodeArguments arguments{
      .q = in_bytes<const char>(problem.q),
      .k = in_bytes<const char>(problem.k),
      .v = in_bytes<const char>(problem.v),
      .problem = forward_problem(problem),
      .heads = static_cast<int>(problem.heads),
      .units_per_request = static_cast<int>(plan.units_per_request),
      .team_size = device::Divisor(static_cast<int>(plan.team_size)),
      .group_tiles = device::Divisor(static_cast<int>(plan.group_tiles)),
      .teams = static_cast<int>(plan.teams),
      .has_fixed_pieces = problem.batch_invariant,
      .pieces = reinterpret_cast<char*>(workspace),
      .slots = reinterpret_cast<char*>(workspace + plan.slots_at),
      .slot_tokens = static_cast<int>(plan.slot_tokens)};
  const runtime::Kernel& decode = DecodeKernel::that_decodes(problem, card.index).loaded();
  const runtime::Kernel& combine = DecodeKernel::that_combines(problem, card.index).loaded();
  decode.launch(device::ceil_div<int64_t>(plan.teams * plan.team_size, plan.config.warps()),
                &arguments, stream, {.starts_early = true});
  combine.launch(problem.batch * problem.heads, &arguments, stream, {.starts_early = true});
}

std::vector<runtime::KernelSource> decode_sources(const Problem& problem) {
  return {DecodeKernel::that_decodes(problem).source(),
          DecodeKernel::that_combines(problem).source()};
}

}  // namespace tileattn::cuda
