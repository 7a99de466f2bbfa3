// What both consumers of the Hopper forward kernel for wide heads do with their columns of O.
#pragma once

#include "device/attention/dropout.cuh"
#include "device/attention/epilogue.cuh"
#include "device/attention/segments.cuh"
#include "device/kernels/sm90/wide/stages.cuh"
#include "device/tile/warpgroup_gemm.cuh"

namespace tileattn::device::hopper::wide {

/// The output's way through shared memory, from where a bulk copy takes each row. That holds the
/// stage a third as long as loads and stores would.
template <Element kElement, int kColumns, int kFirstColumn>
struct RowStaging {
  /// The first 64 columns have no room for padding.
  static constexpr int kPitch = bytes_of(kElement, kColumns) + (kFirstColumn > 0 ? kChunkBytes : 0);

  /// Like write_output().
  template <class Output, class Tile, class Rows>
  __forceinline__ void write(const Output& output, const Tile& tile, int first_query, Rows rows,
                             Below columns, u32 own) const {
    const u32 own_row = first + (16 * warp + own % 16) * kPitch;
    if constexpr (kFirstColumn == 0) {
      const SharedTile<StagingLayout<kElement, kColumns>> panel{first + 16 * warp * kPitch};
      return write_output(output, panel, problem, tile, first_query, rows, columns, 0, own);
    }
    to_operand<kElement>(output).fill([&](u32(&block)[4], int /*row*/, int column) {
      ptx::store_matrices(own_row + own / 16 * kChunkBytes + bytes_of(kElement, column), block);
    });
    ptx::fence_shared_for_async();
    ptx::sync_warp();
    if (own >= 16 || !rows.holds(own) || columns.end <= 0) return;
    char* const to = problem.out.at(tile.batch, tile.head, tile.first_query_row() + first_query) +
                     offset_of_row(rows, problem.out, own) + bytes_of(kElement, kFirstColumn);
    ptx::store_bulk(to, own_row, bytes_of(kElement, columns.end));
    ptx::wait_for_bulk_reads();
  }

  const ForwardProblem& problem;
  u32 first;
  int warp;
};

/// A base for a warp that holds 16 rows of the output, in kColumns from kFirstColumn on.
template <auto kConfig, Variant kVariant, int kFirstColumn, int kColumns>
class OutputColumns : public WarpRows<kConfig, kVariant> {
  using Base = WarpRows<kConfig, kVariant>;

 protected:
  using Traits = wide::Traits<kConfig, kVariant>;
  using Stages = typename Traits::Stages;
  using Output = Accumulator<16, kColumns>;
  static constexpr Element kElement = Traits::kElement;
  using Gemm = WarpgroupGemm<kElement>;
  using Segments = FinishedSegments<kVariant.invariant, Traits::kKeys, Output>;
  using Base::problem_, Base::warp_, Base::work_;

  static constexpr int kWarpgroup = kFirstColumn == 0 ? 0 : 1;
  static constexpr int kBarrier = 1 + kWarpgroup;

 public:
  using SegmentStorage = typename LocalSegments<Output>::Storage;

  /// `warp` counts within the warpgroup.
  __forceinline__ OutputColumns(const HopperForwardArguments& arguments, int warp,
                                SegmentStorage& storage, HeadScalars<kVariant>& scalars)
      : Base(arguments, warp),
        cluster_size_(Traits::cluster_size(arguments)),
        scalars_(scalars),
        softmax_(scalars.get()),
        storage_(storage) {}

 protected:
  /// False once there are no more work tiles.
  __forceinline__ bool receive() {
    work_ = shared_.mailbox.receive();
    if (!work_.exists()) return false;
    this->take_own_head();
    scalars_.load(work_.tile.batch, work_.tile.head);
    return true;
  }

  /// P = 0 would not cancel a NaN in a hidden value. A box may hold those beside the visible keys.
  __forceinline__ void clear_hidden_values(const Stages& stage, int block) const {
    if constexpr (Traits::kRetries) {
      if (work_.is_retry != 0) await_values(stage);
      clear_hidden(values_in(stage), block);
    }
    if constexpr (Traits::kClearsValues) {
      if (work_.is_unmasked(block)) [[likely]] {
        return;
      }
      const Range visible = work_.visible_in(block);
      if (visible.covers({0, Traits::kKeys})) return;
      await_values(stage);
      // A latent value is a key too, which the other warps may still be multiplying.
      if constexpr (kVariant.latent && kWarpgroup == 0)
        ptx::sync_named(kBarrier, kWarpgroupThreads);
      const int own = ptx::thread_index_afresh() % kWarpgroupThreads;
      if (own < Traits::kKeys && !visible.holds(own)) clear_row(values_in(stage), own);
      ptx::fence_shared_for_async();
      ptx::sync_named(kBarrier, kWarpgroupThreads);
    }
  }

  /// Under a mask or a bias.
  template <class Layout>
  __forceinline__ void clear_hidden(SharedTile<Layout> tile, int block) const {
    if (work_.is_retry != 0) [[unlikely]] {
      Traits::Retries::template clear_rows<kElement, kVariant, kWarpgroupThreads>(
          work_, problem_, tile, work_.first_key(block), Traits::kQueries, kBarrier);
    }
  }

  __forceinline__ void start_pv(const Stages& stage, bool overwrites) {
    await_values(stage);
    Gemm::start_adding(output_, stage.p(), values_in(stage), overwrites);
  }

  __forceinline__ void end_segment() {
    segments_.add(softmax_, output_, LocalSegments<Output>(storage_));
  }

  /// Through the last block's stage, which it then releases.
  __forceinline__ void write(const Stages& stage) {
    segments_.hand_back(softmax_, output_, [&] { return LocalSegments<Output>(storage_); });
    if constexpr (Traits::kRetries) shared_.retries.report(work_, output_, 4 * kWarpgroup + warp_);
    if (kVariant.folded && work_.slot >= 0) {
      release(stage);
      return this->write_split(softmax_, output_, kFirstColumn);
    }
    // The other warps must have read V, and the first warpgroup the P that the second overwrites.
    const int of_both = 3 + stage.index();
    if constexpr (kWarpgroup == 0) ptx::arrive_named(of_both, 2 * kWarpgroupThreads);
    ptx::sync_named(kWarpgroup == 0 ? kBarrier : of_both, (1 + kWarpgroup) * kWarpgroupThreads);
    if (!kVariant.folded || work_.heads > 0) {
      RowResult results[Output::kLaneRows];
      softmax_.template finish<kVariant.sinks>(
          output_, results, [&](int i) { return this->sink_of(i); },
          scalars_.gain() * dropout_gain<kVariant>(problem_));
      const RowStaging<kElement, kColumns, kFirstColumn> staging{problem_, values_in(stage).address,
                                                                 warp_};
      write_results(output_, results, staging, problem_, work_.tile, this->first_query(),
                    this->own_rows(), Below{problem_.dim_v - kFirstColumn}, kFirstColumn);
    }
    ptx::fence_shared_for_async();  // or the next tile could land before the staged rows
    release(stage);
  }

  __forceinline__ void release(const Stages& stage) const {
    ptx::sync_warp();
    stage.template signal<Traits::kMayMulticast>(Event::released, cluster_size_);
  }

  [[nodiscard]] __forceinline__ u32 own_state(const Stages& stage, int i) const {
    return stage.state(16 * warp_ + Output::row(i));
  }

  u32 cluster_size_;
  typename Traits::Shared shared_;
  HeadScalars<kVariant>& scalars_;
  OnlineSoftmax<kElement, Output::kLaneRows> softmax_;
  Output output_{};

 private:
  static __forceinline__ void await_values(const Stages& stage) {
    if constexpr (!kVariant.latent) stage.wait_for(Event::values);
  }
  static __forceinline__ auto values_in(const Stages& stage) {
    return stage.template tile<kColumns>(kFirstColumn);
  }

  SegmentStorage& storage_;
  Segments segments_;
};

}  // namespace tileattn::device::hopper::wide
