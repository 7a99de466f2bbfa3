#include "cuda/decode.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>
#include <utility>

#include "core/text.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/kernel_table.hpp"
#include "cuda/problem_class.hpp"
#include "cuda/variant.hpp"
#include "tileattn/attention.hpp"

namespace tileattn::cuda {
namespace {

using device::ceil_div;
using device::DecodeArguments;
using device::DecodeConfig;
using device::Divisor;
using std::int64_t;

DecodeConfig decode_config(const Problem& problem) {
  const std::uint64_t most_heads =
      problem.alibi_slopes || problem.sinks ? 8 : DecodeConfig::kMostRows;
  const std::uint64_t group = problem.heads / problem.kv_heads;
  const auto heads = static_cast<int>(std::min(std::bit_ceil(group), most_heads));
  // A warp's rows decide together when to rescale, so their number shows in the bits.
  const bool needs_few_rows =
      !problem.packed() && !problem.batch_invariant && heads * problem.seq_q <= 8;
  return {.element = element_of(problem),
          .d_head = d_head_of(problem),
          .rows = needs_few_rows ? 8 : DecodeConfig::kMostRows,
          .heads = heads,
          .has_fixed_pieces = problem.batch_invariant};
}

/// Four warps keep an SM's share of the memory busy. More would only leave more pieces.
int blocks_per_sm(const DecodeConfig& config, const runtime::Card& card) {
  return std::clamp(card.shared_bytes_per_sm / (config.shared_bytes() + 1024), 1,
                    4 / config.warps());
}

struct DecodeKernel {
  static DecodeKernel that_decodes(const Problem& problem, int card = 0) {
    const DecodeConfig config = decode_config(problem);
    return {false, config, variant_for(problem, Family::ampere, config.d_head), card};
  }

  static DecodeKernel that_combines(const Problem& problem, int card = 0) {
    return {true,
            {element_of(problem), 0, 0, 0, problem.batch_invariant},
            {.batching = batching_of(problem), .paged = true},
            card};
  }

  [[nodiscard]] runtime::KernelSource source() const {
    const std::string_view file = combines ? "combine_pieces" : "decode";
    const std::string_view element = config.element == device::Element::fp16 ? "fp16" : "bf16";
    const std::string_view is_fixed = config.has_fixed_pieces ? "true" : "false";
    const std::string name = concat(
        "tileattn_", file, '_', words_of(variant), config.has_fixed_pieces ? "invariant_" : "",
        element, combines ? "" : concat('_', config.d_head, '_', config.rows, '_', config.heads));
    const std::string type =
        combines ? concat("CombinePieces<Element::", element, ", ", is_fixed)
                 : concat("Decode<DecodeConfig{Element::", element, ", ", config.d_head, ", ",
                          config.rows, ", ", config.heads, ", ", is_fixed, "}");
    return {name, concat("#include \"device/kernels/", file, ".cuh\"\n",
                         "using namespace tileattn::device;\n", "using Kernel = ", type, ", ",
                         cpp_literal(variant), ">;\n", "TILEATTN_KERNEL(", name, ", Kernel)\n")};
  }

  [[nodiscard]] const runtime::Kernel& loaded() const {
    static KernelTable<DecodeKernel> kernels;
    return kernels.find_or_load(*this, [&] {
      const runtime::Card& own = runtime::card(card);
      if (combines) return runtime::Kernel(own, source(), DecodeArguments::kCombiningThreads, 0);
      // With room for one block more, some SMs would get it while others are still busy.
      const int crowding = own.shared_bytes_per_sm / (blocks_per_sm(config, own) + 1);
      return runtime::Kernel(own, source(), 32 * config.warps(),
                             std::max(config.shared_bytes(), crowding));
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
    tokens = std::min<int64_t>(problem.seq_q, most_decoded(problem));
    units_per_request = ceil_div<int64_t>(tokens, config.tokens());
    group_tiles = ceil_div<int64_t>(problem.heads / problem.kv_heads, config.heads);
    team_size = problem.kv_heads * group_tiles;

    units = problem.batch * units_per_request;
    const int64_t unit_steps =
        device::kStartingSteps +
        std::max<int64_t>(ceil_div<int64_t>(problem.seq_k, config.keys()), 1);
    const int64_t per_unit =
        std::max({unit_steps, problem.heads * tokens, int64_t{device::kMostFixedPieces}});
    if (static_cast<double>(units) * static_cast<double>(per_unit) >= 0x1p30) {
      refuse("q has ", problem.batch, " requests of ", problem.heads, " heads and up to ",
             problem.seq_k, " keys, which is too much for one GPU call; split the batch");
    }
    const int64_t warps = int64_t{card.sm_count} * blocks_per_sm(config, card) * config.warps();
    teams = std::clamp<int64_t>(warps / team_size, 1,
                                ceil_div<int64_t>(units * unit_steps, device::kFewestSteps));

    const int64_t slots =
        problem.batch_invariant ? std::min(units, teams) * device::kMostFixedPieces : units + teams;
    slot_bytes = std::min<int64_t>(tokens, config.tokens()) * problem.heads *
                 DecodeArguments::row_bytes(static_cast<int>(problem.dim_v));
    slots_at = device::round_up<int64_t>(
        kForwardWorkspaceBytes + units * int64_t{sizeof(device::Pieces)}, device::kChunkBytes);
    bytes = slots_at + slots * slot_bytes;
  }

  /// Narrow enough to load a unit's pieces at once, if all units are alike. Of fixed pieces a slice
  /// has 32 columns.
  [[nodiscard]] int slice_lanes() const {
    if (config.has_fixed_pieces) return 8;
    const auto rounds = ceil_div<std::uint64_t>(teams / units + 1, DecodeArguments::kPiecesAtOnce);
    return std::max(32 / static_cast<int>(std::bit_ceil(rounds)), 2);
  }

  DecodeConfig config;
  int64_t tokens;  ///< of a request, at most
  int64_t units_per_request;
  int64_t units;
  int64_t group_tiles;
  int64_t team_size;
  int64_t teams;
  int64_t slot_bytes;
  int64_t slots_at;
  int64_t bytes;
};

Divisor divisor(int64_t value) { return Divisor(static_cast<int>(value)); }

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

DecodeLaunch::DecodeLaunch(const Problem& problem, const runtime::Card& card, bool makes_room)
    : decode_(DecodeKernel::that_decodes(problem, card.index).loaded()),
      combine_(DecodeKernel::that_combines(problem, card.index).loaded()) {
  const DecodePlan plan(problem, card);
  const int64_t slices = ceil_div<int64_t>(problem.dim_v, 4 * int64_t{plan.slice_lanes()});
  const int64_t combined_tokens = problem.packed() ? 1 : plan.tokens;
  // These still read at nearly the full speed of the memory.
  const int64_t fewer_teams = ceil_div<int64_t>(plan.teams * 5, 8);
  auto* const workspace = static_cast<char*>(problem.workspace);
  arguments_ = {.q = in_bytes<const char>(problem.q),
                .k = in_bytes<const char>(problem.k),
                .v = in_bytes<const char>(problem.v),
                .problem = forward_problem(problem),
                .heads = divisor(problem.heads),
                .unit_tokens = divisor(plan.config.tokens()),
                .units_per_request = static_cast<int>(plan.units_per_request),
                .team_size = divisor(plan.team_size),
                .group_tiles = divisor(plan.group_tiles),
                .teams = static_cast<int>(plan.teams),
                .teams_beside_prefill = static_cast<int>(makes_room ? fewer_teams : plan.teams),
                .tiles_taken = workspace,
                .pieces = workspace + kForwardWorkspaceBytes,
                .slots = workspace + plan.slots_at,
                .slot_bytes = plan.slot_bytes,
                .slice_lanes = divisor(plan.slice_lanes()),
                .slices = divisor(slices),
                .combined_tokens = divisor(combined_tokens)};
  decode_blocks_ = ceil_div<int64_t>(plan.teams * plan.team_size, plan.config.warps());
  combine_blocks_ = ceil_div<int64_t>(problem.batch * combined_tokens * problem.heads * slices,
                                      DecodeArguments::kCombiningThreads / 32);
}

void DecodeLaunch::launch_pieces(void* stream) const {
  decode_.launch(decode_blocks_, &arguments_, stream, {.starts_early = true});
}

void DecodeLaunch::launch_combining(void* stream) const {
  combine_.launch(combine_blocks_, &arguments_, stream, {.starts_early = true});
}

std::vector<runtime::KernelSource> decode_sources(Problem problem) {
  std::vector<runtime::KernelSource> sources;
  const auto add = [&](const DecodeKernel& kernel) {
    runtime::KernelSource source = kernel.source();
    if (std::ranges::count(sources, source.name, &runtime::KernelSource::name) == 0) {
      sources.push_back(std::move(source));
    }
  };
  problem.kv_heads = 1;
  for (const bool is_invariant : {false, true}) {
    problem.batch_invariant = is_invariant;
    add(DecodeKernel::that_combines(problem));
    for (problem.heads = 1; problem.heads <= DecodeConfig::kMostRows; problem.heads *= 2) {
      for (const int tokens : {1, most_decoded(problem)}) {
        problem.seq_q = tokens;
        add(DecodeKernel::that_decodes(problem));
      }
    }
  }
  return sources;
}

}  // namespace tileattn::cuda
