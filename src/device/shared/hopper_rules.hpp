// What follows from a Hopper config, for the kernel, the selector and the tuner alike.
#pragma once

#include "device/shared/swizzle.hpp"
#include "device/shared/variant.hpp"

namespace tileattn::device::hopper {

inline constexpr int kSharedLimit = 227 * 1024;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kBarrierBytes = 320;
inline constexpr int kMailboxBytes = 160;
inline constexpr int kRetryLogBytes = 512;
inline constexpr int kWideStages = 3;

/// Whether the output is too wide for a warpgroup, so that it takes the kernel for wide heads.
constexpr bool is_wide(int d_head) { return d_head > 256; }

constexpr int consumers(const auto& config) { return config.B_r / kWarpgroupRows; }

/// The consumer warpgroups and the producer's.
constexpr int threads(const auto& config) {
  return (is_wide(config.d_head) ? 3 : consumers(config) + 1) * kWarpgroupThreads;
}

/// The producer gives up its registers, so that the consumers can have more.
constexpr int producer_registers(int consumers) { return consumers == 2 ? 24 : 32; }
constexpr int consumer_registers(int consumers) { return consumers == 2 ? 240 : 160; }

constexpr bool is_fp8(const auto& config) { return element_of(config) == Element::e4m3; }

/// With e4m3, the tensor cores' sums keep only 13 bits. Values with a mean lose about 1.5% over so
/// many keys, and as much again over each as many.
inline constexpr int kFp8SegmentKeys = 1024;

/// S, P and O, which a consumer thread holds all at once.
constexpr int tile_registers(const auto& config) {
  const int operands = config.B_c + (config.q_in_registers ? config.d_head : 0);
  return (config.B_c + config.d_head) / 2 + bytes_of(element_of(config), operands) / 8;
}

/// What a kernel does with the shared memory that K and V leave.
struct SharedPlan {
  /// What each row of O has there.
  enum Output {
    segments,  ///< the merge of segments, whose space then stages the row
    row,       ///< all of it, so that TMA can store it
    panel,
  };

  int q_stages;  ///< with a second, the next Q arrives while this one is in use
  Output output;
  int output_bytes;  ///< of a row
  int bytes;
  int raw_stages;  ///< of e4m3 values that are yet to be transposed
};

/// The first that fits, or else the smallest.
constexpr SharedPlan shared_plan(const auto& config, bool is_invariant = false) {
  constexpr Element kOutput = Element::bf16;  // or as wide
  constexpr int kStateBytes = 2 * kFloatBytes;
  const auto with = [&](int q_stages, SharedPlan::Output output, int raw_stages = 0) {
    const bool keeps_segments = output == SharedPlan::segments;
    const int columns =
        output == SharedPlan::panel ? panel_columns(kOutput, config.d_head) : config.d_head;
    const int row =
        keeps_segments && is_invariant ? kFloatBytes * columns : bytes_of(kOutput, columns);
    const int inputs = q_stages * config.B_r + (2 * config.stages + raw_stages) * config.B_c;
    return SharedPlan{q_stages, output, row,
                      bytes_of(element_of(config), inputs * config.d_head) +
                          config.B_r * (row + (keeps_segments ? kStateBytes : 0)) + kRetryLogBytes +
                          kBarrierBytes + kMailboxBytes,
                      raw_stages};
  };
  if (is_fp8(config)) {
    const SharedPlan plans[] = {with(2, SharedPlan::segments, 2), with(1, SharedPlan::segments, 2)};
    for (const SharedPlan& plan : plans) {
      if (plan.bytes <= kSharedLimit) return plan;
    }
    return with(1, SharedPlan::segments, 1);
  }
  const SharedPlan plans[] = {with(2, SharedPlan::segments), with(1, SharedPlan::segments),
                              with(2, SharedPlan::row), with(2, SharedPlan::panel),
                              with(1, SharedPlan::row)};
  for (const SharedPlan& plan : plans) {
    if (plan.bytes <= kSharedLimit && (is_invariant || plan.output != SharedPlan::segments))
      return plan;
  }
  return with(1, SharedPlan::panel);
}

/// A ragged tile may begin at a negative row, where TMA cannot store. A bias or a mask leaves no
/// registers for that beside the plain stores, which an output of other strides needs.
constexpr bool stores_by_tma(const auto& config, Variant variant) {
  return variant.batching == Batching::dense && !variant.hides_keys() && !is_wide(config.d_head) &&
         shared_plan(config, variant.invariant).output != SharedPlan::panel;
}

/// The first rule that the config breaks, or null if it is valid.
constexpr const char* broken_rule(const auto& config) {
  if (const char* rule = broken_input_rule(config, /*takes_fp8=*/true)) return rule;
  if (is_fp8(config) && (config.d_head % 64 != 0 || config.B_c % 32 != 0))
    return "with e4m3, d_head must be a multiple of 64 and B_c a multiple of 32";
  if (config.cluster != 1 && config.cluster != 2) return "cluster must be 1 or 2";
  if (is_wide(config.d_head)) {
    if (is_fp8(config)) return "with e4m3, d_head must be at most 256";
    const bool is_the_one = config.B_r == kWarpgroupRows && config.B_c == kWarpgroupRows &&
                            config.stages == kWideStages && config.q_in_registers &&
                            !config.pingpong && !config.overlap;
    return is_the_one
               ? nullptr
               : "above d_head 256, B_r and B_c must be 64, with q_in_registers, 3 stages, and "
                 "neither pingpong nor overlap";
  }
  if (config.B_r != 128 && config.B_r != 192) return "B_r must be 128 or 192";
  if (config.B_c < 32 || config.B_c > 256 || config.B_c % 16 != 0) {
    return "B_c must be a multiple of 16 from 32 to 256";
  }
  if (config.stages < 2 || config.stages > 4) return "stages must be 2, 3 or 4";
  if (is_fp8(config) && tile_registers(config) + 16 > consumer_registers(consumers(config))) {
    return "its tiles must fit a thread's registers: 5 * B_c / 8 + d_head / 2, plus d_head / 8 "
           "with q_in_registers, must be at most 224, or 144 if B_r is 192";
  }
  if (!is_fp8(config) && tile_registers(config) + 32 > consumer_registers(consumers(config))) {
    return "its tiles must fit a thread's registers: 3 * B_c / 4 + d_head / 2, plus d_head / 4 "
           "with q_in_registers, must be at most 208, or 128 if B_r is 192";
  }
  if (shared_plan(config).bytes > kSharedLimit)
    return "its tiles must fit 227 KiB of shared memory";
  return nullptr;
}

}  // namespace tileattn::device::hopper
