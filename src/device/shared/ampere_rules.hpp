// What follows from an Ampere config, for the kernel, the selector and the tuner alike.
// The config's type is left open so that device code needs nothing outside its folder.
#pragma once

#include "device/shared/element.hpp"
#include "device/shared/occupancy.hpp"
#include "device/shared/variant.hpp"

namespace tileattn::device::ampere {

/// The most shared memory that any supported GPU gives one thread block.
inline constexpr int kLargestSharedBytes = 227 * 1024;

constexpr int threads(const auto& config) { return 32 * config.n_warps; }

/// Registers hold no more of the output than this, so the widest heads take two blocks a tile.
constexpr int value_columns(const auto& config) { return min_of(config.d_head, 256); }
constexpr int blocks_per_tile(const auto& config) { return config.d_head / value_columns(config); }

/// One Q, one K and one V tile.
constexpr int shared_bytes(const auto& config) {
  return bytes_of(element_of(config),
                  (config.B_r + config.B_c) * config.d_head + config.B_c * value_columns(config));
}

/// How many thread blocks the compiler must leave registers for: as many as fit beside the tiles
/// that a thread cannot do without.
constexpr int ctas_that_fit(int block_threads, int tile_registers, int block_shared_bytes) {
  constexpr int kOtherRegisters = 40;
  const int by_registers = 65536 / (block_threads * (tile_registers + kOtherRegisters));
  const int by_shared = blocks_in_shared(kMostSharedBytesPerSm, block_shared_bytes);
  return clamp(min_of(by_registers, by_shared), 1, 4);
}

constexpr int target_ctas_per_sm(const auto& config) {
  const int rows = config.B_r / config.n_warps;
  const int resident_q = config.Q_mma_load_K_tiles == 0 ? rows * config.d_head / 64 : 0;
  const int registers = rows * (value_columns(config) + config.B_c) / 32 + resident_q;
  return ctas_that_fit(threads(config), registers, shared_bytes(config));
}

/// The first rule that the config breaks, or null if it is valid.
constexpr const char* broken_rule(const auto& config, int shared_limit = kLargestSharedBytes) {
  if (const char* rule = broken_input_rule(config)) return rule;
  if (config.B_r != 64 && config.B_r != 128) return "B_r must be 64 or 128";
  if (config.B_c != 32 && config.B_c != 64 && config.B_c != 128) return "B_c must be 32, 64 or 128";
  if (config.n_warps != 4 && config.n_warps != 8) return "n_warps must be 4 or 8";
  if (config.B_r < 16 * config.n_warps) {
    return "each warp needs at least 16 rows, so B_r must be at least 16 * n_warps";
  }
  if (config.eager_load_blocks && !config.async_copy) return "eager_load_blocks needs async_copy";

  const int q_count = config.Q_mma_load_K_tiles;
  const int k_count = config.K_mma_load_K_tiles;
  const int v_count = config.V_mma_load_K_tiles;
  const auto is_count = [](int count) {
    return count == 0 || (count >= 2 && (count & (count - 1)) == 0);
  };
  if (!is_count(k_count)) return "K_mma_load_K_tiles must be 0 or a power of two from 2";
  if (!is_count(v_count)) return "V_mma_load_K_tiles must be 0 or a power of two from 2";
  if (q_count != 0 && q_count != k_count) {
    return "Q_mma_load_K_tiles must be 0 or equal K_mma_load_K_tiles";
  }
  const int k_axis = config.d_head / 8;
  const int v_axis = config.B_c / 8;
  if (k_count != 0 && k_axis % k_count != 0) return "K_mma_load_K_tiles must divide d_head / 8";
  if (v_count != 0 && v_axis % v_count != 0) return "V_mma_load_K_tiles must divide B_c / 8";
  if (config.mma_double_buffer_loads && 2 * k_count > k_axis) {
    return "mma_double_buffer_loads needs K_mma_load_K_tiles to be at most half of d_head / 8";
  }
  if (config.mma_double_buffer_loads && 2 * v_count > v_axis) {
    return "mma_double_buffer_loads needs V_mma_load_K_tiles to be at most half of B_c / 8";
  }
  if (shared_bytes(config) > shared_limit) {
    return "its tiles of Q, K and V must fit the GPU's shared memory";
  }
  return nullptr;
}

}  // namespace tileattn::device::ampere
