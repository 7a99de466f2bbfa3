// The shared memory of the Hopper forward kernel for wide heads, and the way of a stage through it.
#pragma once

#include "device/kernels/sm90/forward_work.cuh"
#include "device/kernels/sm90/retry.cuh"

namespace tileattn::device::hopper::wide {

inline constexpr int kLoaders = 3;
inline constexpr int kConsumerWarps = 8;

/// What happens to a stage, in order. Each has an mbarrier.
enum class Event {
  keys,      ///< K, or a work tile's Q, has arrived
  scores,    ///< Q Kᵀ has read K, so V may take its place
  values,    ///< V has arrived, or a latent K that is still e4m3
  p,         ///< P and its rows' states are there
  released,  ///< P V has read them
};

/// A thread's position in the ring of stages.
template <Element kElement>
class Stages {
 public:
  static constexpr int kCount = kWideStages;
  static constexpr int kEvents = 5;
  static constexpr int kBarrierBytes = 8 * kEvents * kCount;
  template <int kColumns>
  using Layout = TileLayout<kElement, kWarpgroupRows, kColumns>;
  static constexpr int kPanelColumns = Layout<kLargestHeadDim>::kPanelColumns;
  using Panel = Layout<kPanelColumns>;

  /// Beside the tiles of a stage.
  struct Notes {
    SoftmaxState states[kWarpgroupRows];
    Chunk hidden;  ///< a word from each loader warp
  };

  /// The last panel of Q, which registers have no room for.
  static __forceinline__ SharedTile<Panel> rest_of_q() {
    return {ptx::shared_memory() + kCount * Layout<kLargestHeadDim>::kBytes};
  }
  static __forceinline__ u32 end() { return notes_of(kCount); }
  static __forceinline__ u32 barriers() {
    return ptx::shared_memory() + kSharedLimit - kBarrierBytes;
  }

  static __forceinline__ void initialise(Event event, int arrivals) {
#pragma unroll
    for (int stage = 0; stage < kCount; ++stage)
      ptx::init_mbarrier(barrier_of(stage, event), arrivals);
  }

  [[nodiscard]] __forceinline__ int index() const { return static_cast<int>(stage_); }

  template <int kColumns>
  [[nodiscard]] __forceinline__ SharedTile<Layout<kColumns>> tile(int first_column = 0) const {
    return {ptx::shared_memory() + stage_ * Layout<kLargestHeadDim>::kBytes +
            first_column / kPanelColumns * Panel::kBytes};
  }
  /// It takes the place of any columns that K has beyond V's.
  [[nodiscard]] __forceinline__ SharedTile<Panel> p() const {
    return tile<kPanelColumns>(kLargestValueDim);
  }
  [[nodiscard]] __forceinline__ u32 state(int row) const {
    return notes_of(stage_) + row * sizeof(SoftmaxState);
  }
  [[nodiscard]] __forceinline__ u32 hidden() const { return state(kWarpgroupRows); }

  [[nodiscard]] __forceinline__ u32 barrier(Event event) const { return barrier_of(stage_, event); }
  __forceinline__ void wait_for(Event event) const { ptx::wait_for_phase(barrier(event), parity_); }
  __forceinline__ void wait_until_free() const {
    ptx::wait_for_phase(barrier(Event::released), parity_ ^ 1);
  }

  /// For a whole warp. If the blocks of a cluster share their loads, each of them hears of it.
  template <bool kMayMulticast = false>
  __forceinline__ void signal(Event event, u32 blocks = 1) const {
    if constexpr (kMayMulticast) {
      if (lane() < blocks) ptx::arrive_in_block(barrier(event), lane());
    } else {
      ptx::arrive_if(lane() == 0, barrier(event));
    }
  }

  __forceinline__ void advance() {
    const bool wraps = stage_ == kCount - 1;
    stage_ = wraps ? 0 : stage_ + 1;
    parity_ ^= wraps ? 1 : 0;
  }

 private:
  static __forceinline__ u32 notes_of(u32 stage) {
    return rest_of_q().end() + stage * sizeof(Notes);
  }
  static __forceinline__ u32 barrier_of(u32 stage, Event event) {
    return barriers() + 8 * (kCount * static_cast<int>(event) + stage);
  }

  u32 stage_ = 0;
  u32 parity_ = 0;
};

/// What the roles of the kernel agree on.
template <auto kConfig, Variant kVariant>
struct Traits : ForwardWork<kConfig, kVariant> {
  using Work = ForwardWork<kConfig, kVariant>;
  using WorkTile = typename Work::WorkTile;
  using Stages = wide::Stages<Work::kElement>;
  using Retries = RetryLog<WorkTile, kConsumerWarps>;

  static constexpr bool kHasDemand = !Work::kIsDense && !Work::kRetries;
  static constexpr bool kOverlapsTiles = false;
  /// Whether each thread of the loaders arrives at the barriers of K and V, beside each warp.
  static constexpr bool kArrivesAfterCopies = kVariant.scattered && !Work::kWidens;

  /// The loaders alone would take twice as long to widen a latent K as memory does to bring it. So
  /// the warpgroup that has most of O widens so many columns.
  static constexpr int kSharedColumns = Work::kWidens && kVariant.latent ? Work::kDim - 128 : 0;

  static constexpr int kGroupRows = 8;
  template <int kColumns>
  using GroupCopy = TileCopy<typename Stages::template Layout<kColumns>, kGroupRows, 32, const char,
                             kVariant.kv_element(Work::kElement)>;

  /// For a warp, on one group of rows.
  template <int kColumns>
  static __forceinline__ void widen(const Stages& stage, int first_row, int first_column) {
    GroupCopy<kColumns>::widen(stage.template tile<kColumns>(first_column).from_row(first_row));
  }

  /// A loader's word has a bit for each entry of key_indices that it skips, and this one once it
  /// has met an index, a page or a length that is out of range.
  static constexpr u32 kBadTile = 1U << 31;

  /// Each thread has a copy, for its positions in the rings.
  struct Shared {
    Stages stages;
    Mailbox<WorkTile> mailbox{Stages::end(), Stages::end() + kMailboxBytes + kRetryLogBytes};
    Retries retries{Stages::end() + kMailboxBytes, mailbox.barriers_end()};
    Relay<1, 0> demand{0, retries.barriers_end()};  ///< a loader asks for the next work tile

    __forceinline__ void initialise(int cluster_size) const {
      constexpr int kWriters = kLoaders * (kArrivesAfterCopies ? 33 : 1);
      Stages::initialise(Event::keys, kWriters + (kSharedColumns > 0 ? 4 : 0));
      if constexpr (kSharedColumns > 0) Stages::initialise(Event::values, 32 * kLoaders);
      Stages::initialise(Event::p, 4);
      Stages::initialise(Event::released, kConsumerWarps * cluster_size);
      if constexpr (!kVariant.latent) {
        Stages::initialise(Event::scores, 4 * cluster_size);
        Stages::initialise(Event::values, kWriters);
      }
      mailbox.initialise(32 * (kLoaders + kConsumerWarps));
      if constexpr (kHasDemand) demand.initialise(1);
      if constexpr (Work::kRetries) retries.initialise();
    }
  };
};

}  // namespace tileattn::device::hopper::wide
