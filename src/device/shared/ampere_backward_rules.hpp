// What follows from the config of an Ampere backward kernel, for it and its launcher alike.
#pragma once

#include "device/shared/ampere_rules.hpp"
#include "device/shared/backward_arguments.hpp"

namespace tileattn::device::ampere {

/// The rows that a block keeps, and makes the gradients of. It walks the others in steps.
enum class Kept { queries, keys };

/// Several warps may have the same kept rows. If those are keys, the warps take two roles, dV and
/// dK. If a role has several warps, each computes a part of a step's scores and a part of the
/// gradient's columns.
struct BackwardLayout {
  constexpr BackwardLayout(const BackwardConfig& config, Variant variant, Kept kept)
      : kept_rows(kept == Kept::queries ? config.B_r : config.B_c),
        step_rows(kept == Kept::queries ? config.B_c : config.B_r),
        value_dim(value_width(config.d_head, variant)),
        roles(kept == Kept::keys && config.warps * config.warp_rows > kept_rows ? 2 : 1),
        parts(config.warps * config.warp_rows / kept_rows / roles),
        records(kept == Kept::keys ? ceil_div(step_rows, RowStats::kRows) : 0) {
    const int row_bytes = bytes_of(config.element, config.d_head + value_dim);
    const int score_bytes = bytes_of(config.element, kept_rows * step_rows);
    stages_at = kept_rows * row_bytes;
    handover_at = stages_at + config.stages * step_rows * row_bytes;
    const int handover_bytes = round_up(3 * config.warp_rows * step_rows / parts, 32 * kChunkBytes);
    pools_at = handover_at + (roles > 1 ? config.warps / roles * handover_bytes : 0);
    stats_at = pools_at + (parts > 1 ? roles * score_bytes : 0);
    shared_bytes = stats_at + config.stages * records * static_cast<int>(sizeof(RowStats));

    const bool makes_both = kept == Kept::keys && roles == 1;
    const int summed_columns = (config.d_head + (makes_both ? value_dim : 0)) / parts;
    const int score_columns = step_rows / parts * (roles == 1 ? 2 : 1);
    const int kept_columns = config.d_head + (roles == 1 ? value_dim : 0);
    int registers = config.warp_rows * (summed_columns + score_columns) / 32;
    const int for_kept_rows = config.warp_rows * kept_columns / 64;
    keeps_in_registers = registers + for_kept_rows <= kMostTileRegisters;
    if (keeps_in_registers) registers += for_kept_rows;
    ctas_per_sm = ctas_that_fit(32 * config.warps, registers, shared_bytes);
  }

  int kept_rows;
  int step_rows;
  int value_dim;
  int roles;
  int parts;
  int records;  ///< of RowStats in a stage

  // Offsets in shared memory, which begins with the kept tiles.
  int stages_at = 0;
  int handover_at = 0;
  int pools_at = 0;
  int stats_at = 0;
  int shared_bytes = 0;

  bool keeps_in_registers = false;
  int ctas_per_sm = 0;  ///< that the compiler must leave registers for

 private:
  static constexpr int kMostTileRegisters = 192;
};

struct BackwardArguments {
  BackwardProblem problem;
  TileOrder order;
};

}  // namespace tileattn::device::ampere
