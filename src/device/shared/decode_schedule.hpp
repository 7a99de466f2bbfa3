// How the kernels that decode share out the keys.
//
// A unit is some tokens of a request, whose keys are walked in steps. The steps of all units lie
// end to end, and each team of warps takes an equal stretch. A unit that several teams share is
// done in pieces, whose results go to slots in the workspace.
#pragma once

#include "device/shared/range.hpp"
#include "device/shared/types.hpp"

namespace tileattn::device {

/// Where a unit's pieces lie, if it has more than one.
struct KvSplits {
  int first_slot;
  int count;
};

/// A team's part of a unit.
struct Stint {
  /// For the first part of a unit of `unit_steps`.
  [[nodiscard]] constexpr KvSplits splits(int unit_steps) const {
    return {slot, 1 + ceil_div(unit_steps - steps.end, piece_steps)};
  }

  Range steps;
  int piece_steps;
  int slot;       ///< of its first result; any others follow
  bool is_whole;  ///< there is no other part
};

/// Fewer are not worth a result of their own.
inline constexpr int kFewestSteps = 2;
/// What starting a unit costs, in steps. So many lie idle before each.
inline constexpr int kStartingSteps = 2;
inline constexpr int kMostFixedSplits = 32;

/// The steps of all units, and one team's share of them.
class Stretch {
 public:
  constexpr Stretch(int all_steps, int partitions, int partition)
      : length_(max_of(ceil_div<u32>(all_steps, partitions), u32{kFewestSteps})),
        team_(partition),
        own_{partition * length_, min_of((partition + 1) * length_, all_steps)} {}

  [[nodiscard]] constexpr Range steps() const { return own_; }

  /// The unit is cut where the teams' stretches end. `unit` is its place among all steps.
  [[nodiscard]] constexpr Stint balanced_stint(int ordinal, Range unit) const {
    return {part_of(unit), length_, ordinal + team_, own_.covers(unit)};
  }

  /// The unit is cut by its own length alone. A piece is the team's in whose stretch it begins. The
  /// first team adds its pieces up itself, into the slot of the last, so only a unit in which a
  /// stretch ends needs slots.
  [[nodiscard]] constexpr Stint fixed_stint(int ordinal, Range unit, int tokens) const {
    const int steps = unit.end - unit.begin;
    const int piece = max_of(ceil_div(steps, kMostFixedSplits / tokens), kFewestSteps);
    const Range part = part_of(unit);
    const Range splits{ceil_div(part.begin, piece), ceil_div(part.end, piece)};
    const Range own{splits.begin * piece, min_of(splits.end * piece, steps)};
    const int first_slot = min_of(ordinal, unit.begin / length_) * kMostFixedSplits;
    return {own, piece, first_slot + (splits.begin == 0 ? splits.end - 1 : splits.begin),
            own.covers({0, steps})};
  }

 private:
  [[nodiscard]] constexpr Range part_of(Range unit) const {
    return Range{max_of(unit.begin, own_.begin), min_of(unit.end, own_.end)}.from(unit.begin);
  }

  int length_;
  int team_;
  Range own_;
};

}  // namespace tileattn::device
