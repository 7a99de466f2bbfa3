// What the backward passes of the families share: the workspace, the kernel that fills the table of
// RowStats before theirs, and the small kernels after theirs.
#pragma once

#include <cstdint>

#include "cuda/common/arguments.hpp"
#include "cuda/common/family.hpp"
#include "device/shared/backward_arguments.hpp"

namespace tileattn::cuda {

/// After its header the workspace has the dK and dV of the splits, if there are several. Then come
/// the counters, the RowStats and the family's own scratch, each aligned to a cache line.
class BackwardWorkspace {
 public:
  /// With `ends_with_sequence`, the record of RowStats that is not full is a sequence's first.
  BackwardWorkspace(const ProblemShape& shape, const runtime::Gpu& gpu,
                    bool ends_with_sequence = false, std::int64_t scratch_bytes = 0);

  /// One for the tile scheduler, then one for each record of RowStats. All start at 0.
  [[nodiscard]] std::uint32_t* counters(const Call& call) const;
  [[nodiscard]] char* scratch(const Call& call) const { return at(call, scratch_at_); }
  [[nodiscard]] device::BackwardProblem arguments(const Call& call) const;

  /// Adds what precedes and follows the family's own launches, which the plan has by now.
  ///
  /// With `early_heads`, only so many query heads, counted through the batch, are prepared before
  /// the family's first kernel starts. The others are prepared beside it, on `side_sms`.
  void complete(Plan& plan, int early_heads = 0, int side_sms = 0) const;

  /// Few KV heads and few keys make too few tiles to fill a GPU. The work on each KV head is then
  /// split, and each split's dK and dV are written as those of a head of its own.
  device::DkvSplits splits;

 private:
  void add_bias_gradient(Plan& plan) const;
  void add_captured_gradients(Plan& plan) const;
  [[nodiscard]] char* at(const Call& call, std::int64_t offset) const;

  int sm_count_;
  TileGrid slots_;
  bool ends_with_sequence_;
  std::int64_t split_rows_;
  std::int64_t aligned_at_;  // the other offsets count from the first line at or after this
  std::int64_t stats_at_;
  std::int64_t rare_stats_at_;
  std::int64_t scratch_at_;
  std::int64_t end_;
};

/// All that needs no workspace.
device::BackwardProblem backward_arguments(const Call& call);

KernelSpec backward_kernel(const KernelTemplate& kind, const device::BackwardConfig& config,
                           device::Variant variant, int threads, int shared_bytes);

}  // namespace tileattn::cuda
