// The thread that carries one consumer's pieces of dQ between shared and global memory.
//
// The blocks of keys that a piece's queries see contribute in their order, which a count in global
// memory keeps. The first stores its piece in fp32, and later ones add theirs. The last fetches the
// sum, which its consumer completes and rounds. So no pass zeroes or converts the sums, and they
// live their short life in the L2. A job waits only for jobs that were handed out before it.
#pragma once

#include "device/kernels/sm90/backward_plan.cuh"
#include "device/ptx/semaphore.cuh"

namespace tileattn::device::hopper {

template <BackwardConfig kConfig, Variant kVariant>
class Courier {
  using Plan = BackwardPlan<kConfig, kVariant>;
  using Job = typename Plan::Job;
  using Step = typename Plan::Step;

 public:
  __forceinline__ Courier(const HopperBackwardArguments& arguments, int consumer)
      : arguments_(arguments), consumer_(consumer), desk_(shared_.desk(consumer)) {}

  __forceinline__ void run() {
    typename Plan::PieceDealer dealer(consumer_);
    for (Job job; (job = shared_.jobs.receive()).exists();) {
#pragma unroll 1
      for (Step step = job.first_step(); job.has(step);
           step = job.after(step, arguments_.problem)) {
        if (const int piece = dealer.deal(); piece >= 0) carry(job, step, piece);
      }
    }
  }

 private:
  __forceinline__ void carry(const Job& job, Step step, int piece) {
    const BackwardProblem& problem = arguments_.problem;
    const auto [earlier, is_last] = Plan::place_of(job, step, problem);
    const int head = job.tile.head + step.member;
    const int first_query = step.first_query + piece * kWarpgroupRows;
    const Range rows{max_of(first_query, 0), min_of(first_query + kWarpgroupRows,
                                                    job.tile.sequence(problem.forward).queries)};
    const int bytes = max_of(rows.end - rows.begin, 0) * Plan::kSumRowBytes;
    char* const sums =
        arguments_.dq_sums.at(job.tile.batch, head, job.tile.first_query_row() + rows.begin);
    const u32 first_row = desk_.buffer + (rows.begin - first_query) * Plan::kSumRowBytes;
    u32* const count =
        arguments_.contributions + Plan::record_of(job.tile, head, first_query, problem);

    if (earlier > 0) wait_for(count, is_last || arguments_.is_ordered ? earlier : 1);
    if (is_last && earlier > 0) {
      ptx::wait_for_phase(desk_.vacated(), parity_);
      ptx::arrive_expecting(desk_.fetched(), bytes);
      if (bytes > 0) ptx::load_bulk(first_row, sums, bytes, desk_.fetched());
    }
    ptx::wait_for_phase(desk_.filled(), parity_);
    parity_ ^= 1;
    if (!is_last && bytes > 0) {
      if (earlier > 0) {
        ptx::add_bulk(sums, first_row, bytes);
      } else {
        ptx::store_bulk(sums, first_row, bytes);
      }
      ptx::wait_for_bulk_reads();
    }
    ptx::arrive(desk_.vacated());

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
  typename Plan::Shared shared_;
  typename Plan::Desk desk_;
  u32 parity_ = 0;
};

}  // namespace tileattn::device::hopper
