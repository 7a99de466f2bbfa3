// What the kernels that decode are told at their launch, and how they share out the keys.
//
// A unit is some tokens of a request, whose keys are walked in steps. The steps of all units lie
// end to end, and each team of warps takes an equal stretch. A unit that is done in several pieces
// leaves each piece's result in a slot of the workspace.
#pragma once

#include "device/shared/element.hpp"
#include "device/shared/forward_arguments.hpp"

namespace tileattn::device {

struct DecodeConfig {
  static constexpr int kRows = 16;
  static constexpr int kStages = 3;

  [[nodiscard]] constexpr int tokens() const { return kRows / heads; }
  [[nodiscard]] constexpr int keys() const { return d_head <= 64 ? 2048 / d_head : 16; }
  [[nodiscard]] constexpr int warps() const { return d_head <= 128 ? 4 : 2; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return warps() * kStages * keys() * d_head * 4;
  }

  Element element;
  int d_head;
  int heads;  ///< of a group, folded into a warp's rows: a power of two up to kRows

  friend constexpr bool operator==(const DecodeConfig&, const DecodeConfig&) = default;
};

/// Where a unit's pieces lie, if it has more than one.
struct Pieces {
  int first_slot;
  int count;
};

/// A team's part of a unit: its `steps`, with a piece ending after every `piece_steps` of them.
struct Stint {
  Range steps;
  int piece_steps;
  int slot;  ///< of its first piece
  Pieces pieces;
};

/// Fewer are not worth a result of their own.
inline constexpr int kFewestSteps = 2;
inline constexpr int kMostFixedPieces = 32;

constexpr int stretch_steps(int all_steps, int teams) {
  return max_of(ceil_div(all_steps, teams), kFewestSteps);
}

/// The unit is cut where the teams' stretches end. `unit` is its place among all steps.
constexpr Stint balanced_stint(int ordinal, Range unit, int team, int stretch) {
  const int first_team = unit.begin / stretch;
  const Range own{max_of(unit.begin, team * stretch), min_of(unit.end, (team + 1) * stretch)};
  return {own.from(unit.begin),
          stretch,
          ordinal + team,
          {ordinal + first_team, (unit.end - 1) / stretch - first_team + 1}};
}

/// The unit is cut by its own length alone. A piece is the team's in whose stretch it begins.
constexpr Stint fixed_stint(int ordinal, Range unit, int team, int stretch) {
  const int steps = unit.end - unit.begin;
  const int piece = max_of(ceil_div(steps, kMostFixedPieces), 4 * kFewestSteps);
  const Range own = balanced_stint(ordinal, unit, team, stretch).steps;
  const int first_slot = ordinal * kMostFixedPieces;
  return {{round_up(own.begin, piece), min_of(round_up(own.end, piece), steps)},
          piece,
          first_slot + ceil_div(own.begin, piece),
          {first_slot, ceil_div(steps, piece)}};
}

struct DecodeArguments {
  static constexpr int kCombiningThreads = 128;

  /// A row of a slot: the output in fp32, then the LSE and three floats that are not used.
  [[nodiscard]] constexpr char* row_in(int slot, int token, int head) const {
    return slots +
           ((i64{slot} * slot_tokens + token) * heads + head) * (problem.dim_v + 4) * sizeof(float);
  }

  Tensor<const char> q, k, v;
  ForwardProblem problem;
  int heads;
  int units_per_request;  ///< at most
  Divisor team_size;      ///< a warp for each KV head and each tile of its group
  Divisor group_tiles;
  int teams;
  bool has_fixed_pieces;

  char* pieces;  ///< of each unit
  char* slots;
  int slot_tokens;
};

}  // namespace tileattn::device
