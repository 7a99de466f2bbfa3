// Planning and launching the kernels for requests with few queries.
#pragma once

#include <cstddef>

#include "core/problem.hpp"
#include "device/shared/decode_arguments.hpp"
#include "runtime/gpu.hpp"
#include "runtime/kernel.hpp"

namespace tileattn::cuda {

/// Whether some request of the problem may be one for the decode kernel.
bool may_decode(const Problem& problem);

/// Whether a problem without a cache is better off with the decode kernel. Its few queries would
/// leave a forward kernel's tiles nearly empty, and perhaps most SMs without a tile.
bool suits_decode(const Problem& problem);

/// It begins with the forward kernels' counter.
std::size_t decode_workspace_bytes(const Problem& problem, const runtime::Gpu& gpu);

class DecodeLaunch {
 public:
  /// With `makes_room`, long requests in the batch leave some SMs to a forward kernel, which must
  /// be launched between the two steps.
  DecodeLaunch(const Problem& problem, const runtime::Gpu& gpu, bool makes_room);

  void launch_pieces(void* stream) const;
  void launch_combining(void* stream) const;

 private:
  const runtime::Kernel& decode_;
  const runtime::Kernel& combine_;
  device::DecodeArguments arguments_;
  unsigned decode_blocks_;
  unsigned combine_blocks_;
};

}  // namespace tileattn::cuda
