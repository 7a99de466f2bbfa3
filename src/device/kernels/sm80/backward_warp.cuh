// What the two Ampere backward kernels share. Each keeps a pair of tiles, Q and dO or K and V, and
// walks the other pair through a ring of stages.
//
// Shared    [ kept pair ][ stages ][ handover ][ pools ][ RowStats of each stage ]
// Barriers  One for the block at each step shows that a stage has arrived and that the one before
//           it is free, as are the handover and the pools. A single stage needs a second one.
//           One more follows the filling of the pools. All are for the whole block: beside
//           barriers for a few warps, compute-sanitizer loses track of those.
#pragma once

#include "device/attention/epilogue.cuh"
#include "device/attention/visible_keys.cuh"
#include "device/shared/ampere_backward_rules.hpp"
#include "device/tile/gemm.cuh"

namespace tileattn::device::ampere {

/// Where a tile begins in a tensor, and how many rows exist from there on.
struct Rows {
  int batch;
  int head;
  int first;
  int count = 0;
};

/// A warp's place in its block, and its way to the tiles.
template <BackwardConfig kConfig, Variant kVariant, Kept kKept>
class BackwardWarp {
 public:
  static constexpr BackwardLayout kLayout{kConfig, kVariant, kKept};
  static constexpr int kThreads = 32 * kConfig.warps;
  static constexpr int kCtasPerSm = kLayout.ctas_per_sm;

 protected:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kDim = kConfig.d_head;
  static constexpr int kValueDim = kLayout.value_dim;
  static constexpr int kWarpRows = kConfig.warp_rows;
  static constexpr int kStepRows = kLayout.step_rows;
  static constexpr int kParts = kLayout.parts;
  static constexpr int kPartRows = kStepRows / kParts;
  static constexpr int kRoleWarps = kConfig.warps / kLayout.roles;
  /// Whether a warp needs no other within a step, and so may skip one.
  static constexpr bool kWorksAlone = kLayout.roles == 1 && kParts == 1;

  static_assert(kRoleWarps / kParts * kWarpRows == kLayout.kept_rows && kPartRows % 16 == 0);

  /// Rows of Q and dO, or of K and V.
  template <int kRows>
  struct Pair {
    SharedTile<TileLayout<kElement, kRows, kDim>> first;
    SharedTile<TileLayout<kElement, kRows, kValueDim>> second{first.end()};
  };

  template <class Layout>
  using Copier = TileCopy<Layout, Layout::kRows, 32 * kRoleWarps, const char>;

  /// The warp's rows, by its part of a step's.
  using Products = Accumulator<kWarpRows, kPartRows>;

  /// The warp's rows of a gradient, and its part of the columns.
  template <int kColumns>
  using Sums = Accumulator<kWarpRows, kColumns / kParts>;

  __forceinline__ BackwardWarp(const BackwardProblem& problem, u32 own_warp)
      : problem_(problem), warp_(own_warp) {}

  static __forceinline__ Pair<kLayout.kept_rows> kept_pair() { return {{ptx::shared_memory()}}; }
  static __forceinline__ Pair<kStepRows> pair_in(int stage) {
    return {{ptx::shared_memory() + kLayout.stages_at +
             stage * bytes_of(kElement, kStepRows * (kDim + kValueDim))}};
  }

  /// The first of the warp's kept rows, and of its part of a step's rows.
  [[nodiscard]] __forceinline__ int own_row() const {
    return static_cast<int>(warp_ % kRoleWarps / kParts) * kWarpRows;
  }
  [[nodiscard]] __forceinline__ int part_row() const { return part() * kPartRows; }

  /// The thread's part of a tile, which the warps of one role copy.
  template <class Layout>
  static __forceinline__ auto copier(SharedTile<Layout> to, const Tensor<const char>& from,
                                     Rows rows) {
    return Copier<Layout>(to, from.at(rows.batch, rows.head, rows.first), from.row_stride);
  }

  /// Starts a group of copies. Zeros stand in for rows that do not exist: P = 0 would not
  /// cancel a NaN there.
  template <class Layout, class Existing>
  static __forceinline__ void copy(SharedTile<Layout> to, Copier<Layout> from, const Existing& rows,
                                   int dim) {
    from.set_tile(to);
    if (rows.covers(Layout::kRows)) {
      from.template load<true>(Whole{}, columns(dim));
    } else {
      from.template load<true>(rows, columns(dim));
    }
  }

  template <class Existing>
  __forceinline__ void copy_kept(const Tensor<const char>& first, const Tensor<const char>& second,
                                 Rows rows, const Existing& existing) const {
    const auto to = kept_pair();
    copy(to.first, copier(to.first, first, rows), existing, problem_.forward.dim);
    copy(to.second, copier(to.second, second, rows), existing, problem_.forward.dim_v);
  }

  /// Waits for the block's copies, all but those of the last kSteps.
  template <int kSteps = 0>
  static __forceinline__ void await_copies() {
    ptx::wait_for_copies<kSteps * kGroupsPerStep>();
    sync();
  }

  static __forceinline__ void sync() {
    if constexpr (kLayout.roles == 1) {
      ptx::sync_block();
    } else {
      ptx::sync_roles();
    }
  }

  /// Once the tiles of K or V have arrived.
  template <class Hidden, class... Layouts>
  static __forceinline__ void clear(const Hidden& hidden, SharedTile<Layouts>... tiles) {
    if constexpr (kVariant.hides_keys()) {
      (hidden.clear(tiles), ...);
      sync();
    }
  }

  /// After the copy of the kept pair. copy_step(step, stage) copies a pair; steps count down to 0.
  template <bool kCopies, class CopyStep>
  static __forceinline__ void start_walk(int steps, CopyStep copy_step) {
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) {
      copy_if_any<kCopies>(copy_step, steps - 1 - stage, stage);
    }
    if constexpr (kLayout.keeps_in_registers) await_copies<kStages - 1>();
  }

  /// Calls compute(step, stage) as each pair arrives; with a single stage, as its copy starts.
  /// In the end all shared memory is free.
  template <bool kCopies, class CopyStep, class Compute>
  static __forceinline__ void walk(int steps, CopyStep copy_step, Compute compute) {
    int stage = 0;
    int free_stage = kStages - 1;
#pragma unroll 1
    for (int step = steps - 1; step >= 0; --step) {
      await_copies<max_of(kStages - 2, 0)>();
      copy_if_any<kCopies>(copy_step, step - (kStages - 1), free_stage);
      compute(step, stage);
      free_stage = stage;
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
    await_copies();
  }

  /// The warp's rows of a kept tile: in registers from now on, or read anew at each step.
  template <class Layout>
  [[nodiscard]] __forceinline__ auto own_rows_of(SharedTile<Layout> tile) const {
    const auto in_shared = as_left<kWarpRows>(tile.from_row(own_row()));
    if constexpr (kLayout.keeps_in_registers) {
      return in_shared.template slice<Layout::kColumns>(0);
    } else {
      return in_shared;
    }
  }

  /// The dot products of the warp's kept rows with its part of a step's.
  template <class Left, class Layout>
  [[nodiscard]] __forceinline__ Products dot(const Left& kept, SharedTile<Layout> walked) const {
    Products products;
    products.clear();
    const SharedOperand<Role::right_transposed, kPartRows, Layout> rows{
        walked.from_row(part_row())};
    Gemm<kElement, Layout::kColumns, 16, false>::into(products, kept, rows);
    return products;
  }

  /// Adds the product of all parts' P or dS with a step's rows to the sums.
  template <class Layout>
  __forceinline__ void accumulate(Sums<Layout::kColumns>& sums, const Products& factors,
                                  SharedTile<Layout> walked) const {
    constexpr int kColumns = Layout::kColumns / kParts;
    static_assert(kColumns % Layout::kPanelColumns == 0);
    const SharedOperand<Role::right, kColumns, Layout> columns{
        {walked.address + part() * (Layout::kBytes / kParts)}};
    Gemm<kElement, kStepRows, 16, false>::into(sums, pooled(to_operand<kElement>(factors)),
                                               columns);
  }

  /// Where the warp of the first role leaves P for its partner in the second. In 16 bits dS would
  /// be rounded twice, and 32 would leave an SM only one block at head dim 128.
  [[nodiscard]] __forceinline__ auto handover() const {
    using Parked = ParkedAccumulator<Products>;
    static_assert(kRoleWarps * Parked::kBytes == kLayout.pools_at - kLayout.handover_at);
    return Parked{ptx::shared_memory() + kLayout.handover_at + warp_ % kRoleWarps * Parked::kBytes};
  }

  /// After the walk. `rows` are the block's.
  template <class Gradient>
  __forceinline__ void write(Gradient& sums, float factor, const Tensor<char>& to, Rows rows,
                             int dim, bool is_fp32 = false) const {
    constexpr int kStagingBytes = StagingLayout<kElement, kDim, kWarpRows>::kBytes;
    static_assert(kConfig.warps * kStagingBytes <= kLayout.shared_bytes);
    const SharedTile<StagingLayout<kElement, Gradient::kColumns, kWarpRows>> staging{
        ptx::shared_memory() + warp_ * kStagingBytes};
    const int first_column = part() * Gradient::kColumns;
    write_key_gradient(is_fp32, sums, factor, staging, to, rows.batch, rows.head,
                       rows.first + own_row(), Below{rows.count - own_row()},
                       columns(dim).from(first_column), first_column);
  }

  const BackwardProblem& problem_;

 private:
  static constexpr int kStages = kConfig.stages;
  static constexpr int kProductBytes = bytes_of(kElement, kWarpRows* kPartRows);
  static constexpr int kGroupsPerStep = kLayout.records > 0 ? 3 : 2;  // of copies

  [[nodiscard]] __forceinline__ int part() const { return static_cast<int>(warp_ % kParts); }

  template <bool kCopies, class CopyStep>
  static __forceinline__ void copy_if_any(CopyStep copy_step, int step, int stage) {
    if constexpr (!kCopies) return;
    if (step >= 0) {
      copy_step(step, stage);
    } else {
#pragma unroll
      for (int group = 0; group < kGroupsPerStep; ++group) ptx::commit_copies();
    }
  }

  [[nodiscard]] __forceinline__ auto pooled(const Operand<kWarpRows, kPartRows>& own) const {
    if constexpr (kParts == 1) {
      return own;
    } else {
      const u32 index = warp_ / kParts;
      const ParkedOperand<kElement, kWarpRows> pool{ptx::shared_memory() + kLayout.pools_at +
                                                    index * kParts * kProductBytes};
      pool.from(part_row()).store(own);
      sync();
      return pool;
    }
  }

  static __forceinline__ auto columns(int dim) { return columns_of<kVariant.narrow>(dim); }

  u32 warp_;
};

}  // namespace tileattn::device::ampere
