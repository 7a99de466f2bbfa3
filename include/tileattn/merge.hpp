#pragma once

#include <cstddef>
#include <span>

#include "tileattn/view.hpp"

namespace tileattn {

struct MergeOptions {
  /// A cudaStream_t of the tensors' device. Null is the default stream. Unused on the CPU.
  void* stream = nullptr;

  /// merge_workspace_bytes() of GPU memory, aligned to 4 bytes, that nothing else uses until the
  /// call has run.
  std::span<std::byte> workspace = {};
};

/// What merging these parts needs: nothing on the CPU, or for up to 32 of them.
/// Throws if merge() would refuse them.
std::size_t merge_workspace_bytes(std::span<const ConstView> outs, std::span<const ConstView> lses);

/// From the results of attention over disjoint sets of keys, writes the result over their union.
/// On a GPU the work is queued and the call returns.
///
///   outs[i], out   (batch, seq, heads, dim)  or (total, heads, dim)   one of fp16, bf16 and fp32
///   lses[i], lse   (batch, heads, seq)       or (heads, total)        fp32
///
/// Any strides and head dim will do, but `out` and `lse` must overlap no part. Sums are in fp32. A
/// part whose LSE is -inf adds nothing, whatever its row holds; if all are so, the row is 0 and its
/// LSE -inf. Call it as tileattn::merge: unqualified, five arguments can find std::merge.
void merge(std::span<const ConstView> outs, std::span<const ConstView> lses, const View& out,
           const View& lse, const MergeOptions& options = {});

}  // namespace tileattn
