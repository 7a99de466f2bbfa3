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

/// The size is 0 on the CPU, and for up to 32 parts. Throws if the parts are invalid.
std::size_t merge_workspace_bytes(std::span<const ConstView> outs, std::span<const ConstView> lses);

/// Combines the results of attention over disjoint sets of keys into the result over their union.
/// On a GPU the work is queued and the call returns.
///
///   outs[i], out   (batch, seq, heads, dim)  or (total, heads, dim)   one of fp16, bf16 and fp32
///   lses[i], lse   (batch, heads, seq)       or (heads, total)        fp32
///
/// Any strides and head dim work, but `out` and `lse` must not overlap a part. Sums are in fp32. A
/// part whose LSE is -inf adds nothing, whatever its row holds. If every LSE is -inf, the row is 0
/// and its LSE -inf. Write tileattn::merge, because an unqualified call can find std::merge.
void merge(std::span<const ConstView> outs, std::span<const ConstView> lses, const View& out,
           const View& lse, const MergeOptions& options = {});

}  // namespace tileattn
