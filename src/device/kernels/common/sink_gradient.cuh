// The gradient of the sinks: the sum of the terms that prepare_backward left for a head's queries.
//
// Roles     A block has one head. Each thread takes the same row of every so many RowStats.
// Shared    [ the sum of each warp ]
// Barriers  One, before the first warp adds those up.
#pragma once

#include "device/attention/row_stats.cuh"
#include "device/attention/sequence_head.cuh"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant>
class SinkGradient {
 public:
  using Arguments = SinkGradientArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = 1;
  static_assert(kThreads == 32 * 32, "a lane reads the sum of each warp");

  static __forceinline__ void run(const Arguments& arguments) {
    const int head = ptx::block_index();
    const float of_warp = sum_of_lanes<32>(sum_of_thread(arguments, head));
    const u32 own_warp = warp();
    if (lane() == 0) ptx::store_shared(sum_of(own_warp), bits_of(of_warp));
    ptx::sync_block();
    if (own_warp != 0) return;
    const float sum = sum_of_lanes<32>(load_shared_number(sum_of(lane())));
    if (lane() != 0) return;
    store_number<kConfig.element>(arguments.gradient + head * arguments.stride, sum,
                                  arguments.is_fp32);
  }

 private:
  static __forceinline__ float sum_of_thread(const Arguments& arguments, int head) {
    const StatsTable& stats = arguments.stats;
    SequenceHead<kConfig.element, kVariant> place{.batch = 0, .head = head};
    const u32 per_sequence = stats.slots * StatsTable::kSlotRecords;
    const u32 thread = ptx::thread_index();
    float sum = 0;
#pragma unroll 4
    for (u32 index = thread / RowStats::kRows; index < arguments.batch_size * per_sequence;
         index += kThreads / RowStats::kRows) {
      place.batch = static_cast<int>(index / per_sequence);
      const u32 record = stats.first_record(place, head) + index % per_sequence;
      sum += as_float(ptx::load_bits<4>(stats.d_sink(record, thread % RowStats::kRows)));
    }
    return sum;
  }

  static __forceinline__ u32 sum_of(u32 some_warp) {
    return ptx::shared_memory() + some_warp * sizeof(float);
  }
};

}  // namespace tileattn::device
