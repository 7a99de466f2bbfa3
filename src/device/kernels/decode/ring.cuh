// What the warps of a batch-invariant decode tile share: a ring that holds blocks of K and of V in
// turn, and the scores of a block.
#pragma once

#include "device/kernels/decode/cache_runs.cuh"

namespace tileattn::device {

/// start(), abandon(), finish() and has_met_missing_page() are as in DecodeStages.
template <DecodeConfig kConfig, Variant kVariant>
class DecodeRing {
  using WorkTile = DecodeWorkTile<kConfig, kVariant>;
  using Rows = DecodeRows<kConfig, kVariant>;
  static constexpr int kKeys = kConfig.keys();
  static constexpr bool kHasLoaders = kConfig.loaders > 0;
  static constexpr int kParts = kConfig.column_warps();
  static constexpr int kPassRows = kConfig.warps() * kPageRun;  // that the warps copy together
  using KLayout = TileLayout<kConfig.element, kKeys, kConfig.d_head>;
  using VLayout = TileLayout<kConfig.element, kKeys, Rows::kValueDim>;

 public:
  static constexpr int kOwnKeys = kKeys / kParts;

  __forceinline__ DecodeRing(const DecodeArguments& arguments, const WorkTile& work, int kv_head,
                             u32 own_warp)
      : arguments_(arguments),
        work_(work),
        warp_(own_warp),
        k_runs_(arguments.problem, work, kv_head, work.first_key(work.steps.begin) + first_row()),
        v_runs_(k_runs_) {}

  /// Whether the warp only copies.
  static __forceinline__ bool is_loader() { return kHasLoaders && warp() >= kConfig.warps(); }

  __forceinline__ void start() {
    if (kHasLoaders && !is_loader()) return;
#pragma unroll 1
    for (int ahead = 0; ahead < kConfig.ring - 1; ++ahead) {
      if (ahead % 2 == 0) {
        copy<false>(work_.steps.begin + ahead / 2);
      } else {
        copy<true>(work_.steps.begin + ahead / 2);
      }
    }
    k_runs_.check_length();
  }

  __forceinline__ void abandon() const {
    ptx::wait_for_copies<0>();
    ptx::sync_warp();
  }

  __forceinline__ void finish() const {
    ptx::wait_for_copies<0>();
    ptx::sync_block();
  }

  [[nodiscard]] __forceinline__ bool has_met_missing_page() const {
    return k_runs_.has_met_missing_page();
  }

  /// A loader's part in some steps.
  __forceinline__ void load(Range steps) {
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      refill<false>(step);
      refill<true>(step);
    }
  }

  /// Of the warp's keys, within a block.
  [[nodiscard]] __forceinline__ int first_own_key() const {
    return static_cast<int>(warp_ % kParts) * kOwnKeys;
  }

  /// The warp's keys of a step. This and acquire_v() must take turns.
  __forceinline__ auto acquire_k(int step) {
    const SharedTile<KLayout> k{acquire<false>(step)};
    return SharedOperand<Role::right_transposed, kOwnKeys, KLayout>{k.from_row(first_own_key())};
  }

  /// Hands the warp's scores to those with the same rows, and gives its columns of the step's V.
  template <class OwnScores, class Scores>
  __forceinline__ auto acquire_v(int step, const OwnScores& own, Scores& all) {
    for_each_chunk(OwnScores::kLaneColumns, first_own_key() / 4, [&](u32 to, int i, int j) {
      ptx::store_shared(to, Chunk{bits_of(own(i, j)), bits_of(own(i, j + 1)),
                                  bits_of(own(i, j + 2)), bits_of(own(i, j + 3))});
    });
    const SharedTile<VLayout> v{acquire<true>(step)};
    if constexpr (kParts == 1) all = own;
    for_each_chunk(Scores::kLaneColumns, 0, [&](u32 from, int i, int j) {
      const Chunk chunk = ptx::load_shared(from);
#pragma unroll
      for (int n = 0; n < 4; ++n) all(i, j + n) = as_float(chunk.pairs[n]);
    });
    return SharedOperand<Role::right, Rows::Output::kColumns, VLayout, kParts>{
        v, 16 * (warp_ % kParts)};
  }

 private:
  /// Of the warp's first run in a block. The runs go backwards, like the blocks.
  [[nodiscard]] __forceinline__ int first_row() const {
    return kKeys - kPassRows + static_cast<int>(warp_) * kPageRun;
  }

  /// It gives up the block before.
  template <bool kIsV>
  __forceinline__ u32 acquire(int step) {
    if constexpr (kHasLoaders) {
      ptx::sync_roles();
    } else {
      refill<kIsV>(step);
    }
    return place_of(step, kIsV);
  }

  /// Waits for a block, and starts the copy that takes the place of the one before.
  template <bool kIsV>
  __forceinline__ void refill(int step) {
    constexpr int kAhead = int{kIsV} + kConfig.ring - 1;
    ptx::wait_for_copies<kKeys / kPassRows*(kConfig.ring - 2)>();
    const SharedTile<typename OneOf<kIsV, VLayout, KLayout>::Type> block{place_of(step, kIsV)};
#pragma unroll
    for (int pass = 0; pass < kKeys; pass += kPassRows)
      k_runs_.widen(block.from_row(first_row() - pass));
    ptx::sync_roles();
    copy<kAhead % 2 != 0>(step + kAhead / 2);
  }

  /// Each run is a group of copies.
  template <bool kIsV>
  __forceinline__ void copy(int step) {
    const ForwardProblem& problem = arguments_.problem;
#pragma unroll
    for (int pass = 0; pass < kKeys; pass += kPassRows) {
      const int row = first_row() - pass;
      if (step >= work_.steps.end) {
        ptx::commit_copies();
      } else if constexpr (kIsV) {
        v_runs_.next(work_.first_key(step) + row, [&](auto copy_run) {
          copy_run(SharedTile<VLayout>{place_of(step, true)}.from_row(row), arguments_.v,
                   problem.dim_v);
        });
      } else {
        k_runs_.next(work_.first_key(step) + row, [&](auto copy_run) {
          copy_run(SharedTile<KLayout>{place_of(step, false)}.from_row(row), arguments_.k,
                   problem.dim);
        });
      }
    }
  }

  static __forceinline__ u32 place_of(u32 step, bool is_v) {
    return ptx::shared_memory() + (2 * step + u32{is_v}) % kConfig.ring * KLayout::kBytes;
  }

  /// Calls f(address, i, j) for each four of so many of the lane's `columns` of the scores, which
  /// begin with its column `first`.
  template <class F>
  __forceinline__ void for_each_chunk(int columns, int first, F f) const {
    constexpr u32 kRowBytes = 32 * kKeys / 4 * kFloatBytes;  // of all lanes' row i
    const u32 corner = ptx::shared_memory() + kConfig.ring * KLayout::kBytes +
                       warp_ / kParts * Rows::kLaneRows * kRowBytes +
                       (8 * first + lane()) * kChunkBytes;
#pragma unroll
    for (int i = 0; kParts > 1 && i < Rows::kLaneRows; ++i) {
#pragma unroll
      for (int j = 0; j < columns; j += 4) f(corner + i * kRowBytes + 8 * j * kChunkBytes, i, j);
    }
  }

  const DecodeArguments& arguments_;
  const WorkTile& work_;
  u32 warp_;
  CacheRuns<kConfig, kVariant, -kPassRows> k_runs_;
  CacheRuns<kConfig, kVariant, -kPassRows> v_runs_;
};

}  // namespace tileattn::device
