#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "tileattn/attention.hpp"
#include "tileattn/view.hpp"

namespace tileattn {

/// Each d_x is the loss's gradient with respect to x, and has the shape and dtype of x. The layout
/// rules of q apply to every tensor with a head dim.
struct BackwardTensors {
  ConstView q, k, v;

  /// The forward call's results, or those of a merge that included it. The gradients are then that
  /// part's contribution.
  ConstView out, lse;

  ConstView d_out;
  std::optional<ConstView> d_lse = std::nullopt;

  View d_q, d_k, d_v;

  /// Summed over the axes along which the bias is broadcast.
  std::optional<View> d_bias = std::nullopt;
  std::optional<View> d_sinks = std::nullopt;

  /// Empty, or an entry for each of score_mod.arrays(). One that is wanted is contiguous fp32.
  std::span<const std::optional<View>> d_captured = {};
};

/// The size of AttentionOptions::saved, dense or packed: about half that of the output.
std::size_t saved_bytes(const ConstView& q, const ConstView& v);

/// Overwrites the gradients. `options` are those of the forward call; their `lse` and `max_scores`
/// are not used. On a GPU their `workspace` must have backward_workspace_bytes(), and need not be
/// initialised.
void attention_backward(const BackwardTensors& tensors, const AttentionOptions& options = {});

void attention_varlen_backward(const BackwardTensors& tensors, const Packing& packing,
                               const AttentionOptions& options = {});

/// The size is linear in the number of tokens, and 0 on the CPU.
std::size_t backward_workspace_bytes(const BackwardTensors& tensors,
                                     const AttentionOptions& options = {});

std::size_t backward_workspace_bytes(const BackwardTensors& tensors, const Packing& packing,
                                     const AttentionOptions& options = {});

}  // namespace tileattn
