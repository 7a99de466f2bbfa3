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
inline constexpr int kLargestHeadDim = 256;

constexpr int consumers(const auto& config) { return config.B_r / kWarpgroupRows; }

/// The consumer warpgroups and the producer's.
constexpr int threads(const auto& config) { return (consumers(config) + 1) * kWarpgroupThreads; }

/// The producer gives up its registers, so that the consumers can have more.
constexpr int producer_registers(int consumers) { return consumers == 2 ? 24 : 32; }
constexpr int consumer_registers(int consumers) { return consumers == 2 ? 240 : 160; }

/// S, P and O, which a consumer thread holds all at once.
constexpr int tile_registers(const auto& config) {
  return config.B_c * 3 / 4 + config.d_head / 2 + (config.q_in_registers ? config.d_head / 4 : 0);
}

constexpr int shared_bytes_with(const auto& config, int q_stages) {
  const int rows = q_stages * config.B_r + 2 * config.stages * config.B_c;
  const int output_panel = config.B_r * panel_columns(element_of(config), config.d_head);
  return bytes_of(element_of(config), rows * config.d_head + output_panel) + kRetryLogBytes +
         kBarrierBytes + kMailboxBytes;
}

/// With a second tile of Q, the next one arrives while this one is in use.
constexpr int q_stages(const auto& config) {
  return shared_bytes_with(config, 2) <= kSharedLimit ? 2 : 1;
}

constexpr int shared_bytes(const auto& config) {
  return shared_bytes_with(config, q_stages(config));
}

/// The first rule that the config breaks, or null if it is valid.
constexpr const char* broken_rule(const auto& config) {
  if (const char* rule = broken_input_rule(config)) return rule;
  if (config.d_head > kLargestHeadDim) return "d_head must be at most 256 in this family";
  if (config.B_r != 128 && config.B_r != 192) return "B_r must be 128 or 192";
  if (config.B_c < 32 || config.B_c > 256 || config.B_c % 16 != 0) {
    return "B_c must be a multiple of 16 from 32 to 256";
  }
  if (config.stages < 2 || config.stages > 4) return "stages must be 2, 3 or 4";
  if (config.cluster != 1 && config.cluster != 2) return "cluster must be 1 or 2";
  if (tile_registers(config) + 32 > consumer_registers(consumers(config))) {
    return "its tiles must fit a thread's registers: 3 * B_c / 4 + d_head / 2, plus d_head / 4 "
           "with q_in_registers, must be at most 208, or 128 if B_r is 192";
  }
  if (shared_bytes(config) > kSharedLimit) return "its tiles must fit 227 KiB of shared memory";
  return nullptr;
}

}  // namespace tileattn::device::hopper
