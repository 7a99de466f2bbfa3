#pragma once

#include "device/shared/divisor.hpp"
#include "device/shared/schedule.hpp"

namespace tileattn::device {

/// A worker's job in a round. Pairing back and forth evens out jobs that get shorter.
constexpr u32 job_in_round(u32 round, u32 worker, u32 workers) {
  return round * workers + (round % 2 == 0 ? worker : workers - 1 - worker);
}

enum class Pairing { singly, pairs, pairs_then_ramp };

/// Deals the query tiles to workers that stay until all are done, and needs no counter.
///
/// The jobs go in the order of the heads, so that the workers share K and V in the L2. For that to
/// be fair the jobs must be equally long. Where tiles grow with their block, a job is therefore a
/// pair of a late tile and an early one; of an odd number, the last tile is a job alone. The last
/// heads' tiles go singly, longest first. A ramp is two rounds' worth of those: dealt back and
/// forth, it ends all workers together wherever in a round it begins.
class PersistentSchedule {
 public:
  PersistentSchedule() = default;

  /// sequences * heads * blocks is below 2^31.
  constexpr PersistentSchedule(int batch_size, int heads, int blocks, Pairing pairing, int sms)
      : heads_(heads),
        jobs_per_head_(pairing == Pairing::singly ? blocks : ceil_div(blocks, 2)),
        last_heads_(clamp(pairing == Pairing::pairs_then_ramp ? (2 * sms + blocks / 2) / blocks : 1,
                          1, batch_size * heads)),
        first_heads_(batch_size * heads - last_heads_.value()),
        singles_per_head_(pairing == Pairing::singly ? blocks : blocks % 2),
        blocks_(blocks),
        first_jobs_(first_heads_ * jobs_per_head_.value()),
        jobs_(first_jobs_ + last_heads_.value() * blocks),
        workers_(min_of<u32>(jobs_, sms)) {}

  /// Gives each job a worker of its own, and so leaves the dealing to the GPU.
  constexpr void launch_a_block_for_each_work_tile() { workers_ = jobs_; }

  [[nodiscard]] constexpr u32 workers() const { return workers_; }

  /// Calls f(TileIndex) for each of the worker's tiles.
  template <class F>
  constexpr void for_each_tile(u32 worker, F f) const {
    bool is_second = false;
    for (u32 round = 0, job = worker; job < jobs_; job = job_in_round(round, worker, workers_)) {
      const bool is_late = job >= first_jobs_;
      const auto [major, minor] = is_late ? last_heads_.divide(static_cast<int>(job - first_jobs_))
                                          : jobs_per_head_.divide(static_cast<int>(job));
      const int rank = is_late ? major : minor;
      const auto [batch, head] = heads_.divide(is_late ? first_heads_ + minor : major);
      const int block = is_second ? rank - singles_per_head_ : blocks_ - 1 - rank;
      is_second = !is_second && !is_late && rank >= singles_per_head_;
      if (!is_second) ++round;
      f(TileIndex{batch, head, block});
    }
  }

 private:
  Divisor heads_;
  Divisor jobs_per_head_;
  Divisor last_heads_;
  int first_heads_;
  int singles_per_head_;
  int blocks_;
  u32 first_jobs_;
  u32 jobs_;
  u32 workers_;
};

}  // namespace tileattn::device
