// How dQ leaves the fused Hopper backward kernel. Each consumer has a buffer and a dQ store warp,
// whose first thread moves its chunks to and from global memory.
//
// The key blocks that a chunk's queries see contribute in their order, which a semaphore keeps. The
// first stores its chunk in fp32, and later ones add theirs. The last fetches the sum, which its
// consumer completes and rounds. So no pass zeroes or converts the sums, and they stay in the L2. A
// work tile waits only for tiles that were scheduled before it.
#pragma once

#include "device/kernels/sm90/query_walk.cuh"

namespace tileattn::device::hopper {

/// What the warps of the fused Hopper backward kernel agree on.
template <BackwardConfig kConfig, Variant kVariant>
struct BackwardTraits : QueryWalk<kConfig, kVariant, fused_kv_stages(kConfig)> {
  using Walk = QueryWalk<kConfig, kVariant, fused_kv_stages(kConfig)>;

  static constexpr int kConsumers = kConfig.B_c / kWarpgroupRows;
  /// A dQ chunk is 64 rows of one step's contribution to dQ.
  static constexpr int kChunksPerStep = kConfig.B_r / kWarpgroupRows;
  static constexpr int kSumRowBytes = kConfig.d_head * sizeof(float);
  static constexpr int kDqChunkBytes = kWarpgroupRows * kSumRowBytes;
  static_assert(kChunksPerStep <= kConsumers);

  static constexpr int kVisitsAhead = 4;

  using DScoresLayout = TileLayout<kConfig.element, kConfig.B_c, kConfig.B_r>;

  /// The chunks go to the consumers in turn. This follows one consumer's turns.
  class ChunkTurns {
   public:
    explicit __forceinline__ ChunkTurns(int consumer) : ahead_(consumer) {}

    /// Its chunk of the next step, or -1.
    __forceinline__ int next_chunk() {
      if constexpr (kChunksPerStep == kConsumers) return ahead_;
      const bool is_due = ahead_ < kChunksPerStep;
      const int chunk = is_due ? ahead_ : -1;
      ahead_ += (is_due ? kConsumers : 0) - kChunksPerStep;
      return chunk;
    }

   private:
    int ahead_;
  };

  /// The buffer that passes between a consumer and its dQ store warp, with its barriers. The first
  /// two end a phase for each chunk.
  struct DqBuffer {
    static constexpr int kBytes = 24;

    [[nodiscard]] __forceinline__ u32 vacated() const { return barriers; }
    [[nodiscard]] __forceinline__ u32 filled() const { return barriers + 8; }
    /// For a last contribution: the buffer holds the sum of the earlier ones.
    [[nodiscard]] __forceinline__ u32 fetched() const { return barriers + 16; }

    u32 address;
    u32 barriers;
  };

  struct Shared : Walk::template Shared<fused_shared_bytes(kConfig, fused_kv_stages(kConfig))> {
    Relay<2, DScoresLayout::kBytes> d_scores{this->inputs.end(), this->inputs.barriers_end()};

    Mailbox<typename Walk::Visit, kVisitsAhead> visits{
        round_up<u32>(dq_buffer(kConsumers).barriers, kChunkBytes),
        round_up<u32>(dq_buffer(kConsumers).barriers, kChunkBytes) + kVisitsAhead * kChunkBytes};

    [[nodiscard]] __forceinline__ DqBuffer dq_buffer(int consumer) const {
      return {d_scores.end() + consumer * kDqChunkBytes,
              d_scores.barriers_end() + consumer * DqBuffer::kBytes};
    }

    __forceinline__ void initialise() const {
      this->mailbox.initialise((kWarpgroupThreads + 1) * kConsumers);
      this->k.initialise(4 * kConsumers);
      this->v.initialise(4 * kConsumers);
      this->inputs.initialise(kWarpgroupThreads * kConsumers);
      if constexpr (kVariant.listed) visits.initialise((kWarpgroupThreads + 1) * kConsumers);
      d_scores.initialise(4 * kChunksPerStep, 4 * kConsumers);
#pragma unroll
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        ptx::init_mbarrier(dq_buffer(consumer).vacated(), 1);
        ptx::init_mbarrier(dq_buffer(consumer).filled(), kWarpgroupThreads);
        ptx::init_mbarrier(dq_buffer(consumer).fetched(), 1);
        ptx::arrive(dq_buffer(consumer).vacated());
      }
    }
  };
};

template <BackwardConfig kConfig, Variant kVariant>
class DqStoreWarp {
  using Traits = BackwardTraits<kConfig, kVariant>;
  using WorkTile = typename Traits::WorkTile;
  using Step = typename Traits::Step;

 public:
  __forceinline__ DqStoreWarp(const HopperBackwardArguments& arguments, int consumer)
      : arguments_(arguments), consumer_(consumer), dq_buffer_(shared_.dq_buffer(consumer)) {}

  __forceinline__ void run() {
    typename Traits::ChunkTurns turns(consumer_);
    for (WorkTile work; (work = shared_.mailbox.receive()).exists();) {
#pragma unroll 1
      for (Step step = work.first_step(); work.has(step);
           step = work.after(step, arguments_.problem)) {
        const auto resolved = Traits::resolve(work, step, arguments_.problem, shared_);
        if (const int chunk = turns.next_chunk(); chunk >= 0) transfer(work, resolved, chunk);
      }
    }
  }

 private:
  template <class Resolved>
  __forceinline__ void transfer(const WorkTile& work, Resolved step, int chunk) {
    const BackwardProblem& problem = arguments_.problem;
    const auto [earlier, is_last] = Traits::place_of(work, step, problem);
    const int head = work.tile.head + step.head;
    const int first_query = step.first_query + chunk * kWarpgroupRows;
    const Range rows{max_of(first_query, 0), min_of(first_query + kWarpgroupRows,
                                                    work.tile.sequence(problem.forward).queries)};
    const int bytes = max_of(rows.end - rows.begin, 0) * Traits::kSumRowBytes;
    char* const sums =
        arguments_.dq_sums.at(work.tile.batch, head, work.tile.first_query_row() + rows.begin);
    const u32 first_row = dq_buffer_.address + (rows.begin - first_query) * Traits::kSumRowBytes;
    u32* const count =
        arguments_.contributions + Traits::record_of(work.tile, head, first_query, problem);

    if (earlier > 0) wait_for(count, is_last || arguments_.is_ordered ? earlier : 1);
    if (is_last && earlier > 0) {
      ptx::wait_for_phase(dq_buffer_.vacated(), parity_);
      ptx::fence_shared_for_async();  // the consumer may have staged its last chunk there
      ptx::arrive_expecting(dq_buffer_.fetched(), bytes);
      if (bytes > 0) ptx::load_bulk(first_row, sums, bytes, dq_buffer_.fetched());
    }
    ptx::wait_for_phase(dq_buffer_.filled(), parity_);
    parity_ ^= 1;
    if (!is_last && bytes > 0) {
      if (earlier > 0) {
        ptx::add_bulk(sums, first_row, bytes);
      } else {
        ptx::store_bulk(sums, first_row, bytes);
      }
      ptx::wait_for_bulk_reads();
    }
    ptx::arrive(dq_buffer_.vacated());

    if (!is_last) {
      ptx::wait_for_bulk_writes();
      ptx::fence_global_for_async();
      ptx::signal(count);
    } else if (earlier > 0) {
      discard(sums, bytes);
    }
  }

  static __forceinline__ void wait_for(const u32* count, int contributions) {
    ptx::wait_for_signals(count, contributions);
    ptx::fence_global_for_async();
  }

  /// Spares the memory the writing of sums that nobody will read.
  static __forceinline__ void discard(char* sums, int bytes) {
#pragma unroll 4
    for (int line = 0; line < bytes; line += 128) ptx::discard_global(sums + line);
  }

  const HopperBackwardArguments& arguments_;
  int consumer_;
  typename Traits::Shared shared_;
  typename Traits::DqBuffer dq_buffer_;
  u32 parity_ = 0;
};

}  // namespace tileattn::device::hopper
