// The kernels that classify a mask function's blocks, and list those that each tile must visit.
#pragma once

#include "cuda/common/family.hpp"

namespace tileattn::cuda {

/// How a listed kernel divides the scores.
struct ListedTiles {
  [[nodiscard]] int warps() const { return (keeps_keys ? B_c : B_r) / warp_rows; }

  int B_r;
  int B_c;
  int warp_rows = 16;  ///< of a tile
  device::Alignment alignment = {};
  bool keeps_keys = false;     ///< its tiles are of keys, and its blocks of queries
  bool counts_visits = false;  ///< it needs BlockLists::earlier_visits
  bool reads_bitmaps = true;   ///< or else it evaluates the function on partial blocks
};

/// The same call with its `mask` tensor as a mask function, if finding its blocks pays.
ProblemShape with_listed_mask(const ProblemShape& shape);

/// Puts their launches before the plan's others, and their memory after the rest of its workspace.
void add_block_lists(Plan& plan, const ListedTiles& tiles);

/// What the kernels of a call with a function get behind their own arguments.
device::FunctionArguments function_arguments(const Plan& plan, const Call& call);

void classify_blocks(const ClassifyProblem& problem, const runtime::Stream& stream);

}  // namespace tileattn::cuda
