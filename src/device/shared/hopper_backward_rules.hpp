// The Hopper backward kernels' arguments, and their shared memory, for host and device alike.
#pragma once

#include "device/shared/backward_arguments.hpp"
#include "device/shared/hopper_rules.hpp"

namespace tileattn::device {

struct HopperBackwardArguments {
  TensorMap q, k, v, d_out;
  BackwardProblem problem;

  TileOrder order;
  u32 tiles;
  u32* tiles_taken;
  u32 early_tiles;  ///< that need not wait for the kernel before, which prepares the others

  // For the kernel that makes all three gradients.
  u32* contributions;  ///< to the dQ of each record of RowStats, so far
  Tensor<char> dq_sums;
  bool is_ordered;  ///< of all contributions, not only of the first and the last
};

namespace hopper {

/// Beyond this width a warpgroup cannot hold both dK and dV.
inline constexpr int kWidestFusedHead = 128;

/// For the mailbox of work tiles and the barriers.
inline constexpr int kSmallPartsBytes = 512;
inline constexpr int kStagingBytes = 16 * 128;

/// Whether the variant takes registers for each score, beside those of S and dP.
constexpr bool needs_room(Variant variant) {
  return variant.softcap || variant.dropout || variant.bias != Bias::none ||
         variant.mask == Mask::per_score || variant.score_mod || variant.mask_mod;
}

constexpr int stats_bytes(const BackwardConfig& config) {
  return ceil_div(config.B_r, RowStats::kRows) * static_cast<int>(sizeof(RowStats));
}

constexpr int fused_shared_bytes(const BackwardConfig& config, int kv_stages) {
  const int inputs = 2 * (kv_stages * config.B_c + config.stages * config.B_r) * config.d_head;
  const int d_scores = 2 * config.B_c * config.B_r;
  const int dq_buffers = config.B_c * config.d_head * kFloatBytes;
  return bytes_of(config.element, inputs + d_scores) + dq_buffers +
         config.stages * stats_bytes(config) + kSmallPartsBytes;
}

/// With a second tile of K and of V, the next work tile's arrive during this one.
constexpr int fused_kv_stages(const BackwardConfig& config) {
  return fused_shared_bytes(config, 2) <= kSharedLimit ? 2 : 1;
}

/// Whether the kernel for dK and dV of wide heads has the registers to hold K and V. Its GEMMs
/// would otherwise ask more of shared memory than that can give.
constexpr bool holds_keys(const BackwardConfig& config, Variant variant) {
  return config.d_head <= 192 && !needs_room(variant) && !variant.alibi;
}

constexpr int keys_shared_bytes(const BackwardConfig& config, Variant variant) {
  const int row_bytes =
      bytes_of(config.element, config.d_head + value_width(config.d_head, variant));
  return (config.B_c + config.stages * config.B_r) * row_bytes +
         config.B_c * config.B_r * kFloatBytes + 8 * kStagingBytes +
         config.stages * stats_bytes(config) + kSmallPartsBytes;
}

constexpr int queries_shared_bytes(const BackwardConfig& config, Variant variant) {
  const int q_and_k = (config.B_r + config.stages * config.B_c) * config.d_head;
  const int d_out_and_v =
      (config.B_r + config.v_stages * config.B_c) * value_width(config.d_head, variant);
  return bytes_of(config.element, q_and_k + d_out_and_v) + kRetryLogBytes + kSmallPartsBytes;
}

}  // namespace hopper
}  // namespace tileattn::device
