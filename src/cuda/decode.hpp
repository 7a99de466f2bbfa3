// The kernels for requests with few queries.
#pragma once

#include <cstddef>
#include <vector>

#include "core/problem.hpp"
#include "device/shared/decode_arguments.hpp"
#include "runtime/card.hpp"
#include "runtime/compiler.hpp"
#include "runtime/kernel.hpp"

namespace tileattn::cuda {

/// A request with more queries is left to a forward kernel. It does not depend on the batch.
int most_decoded(const Problem& problem);

/// Whether some request of the problem may have no more than that.
bool may_decode(const Problem& problem);

/// It begins with the forward kernels' workspace.
std::size_t decode_workspace_bytes(const Problem& problem, const runtime::Card& card);

class DecodeLaunch {
 public:
  /// With `makes_room`, long requests in the batch leave some SMs to a forward kernel, which must
  /// be launched between the two steps.
  DecodeLaunch(const Problem& problem, const runtime::Card& card, bool makes_room);

  void launch_pieces(void* stream) const;
  void launch_combining(void* stream) const;

 private:
  const runtime::Kernel& decode_;
  const runtime::Kernel& combine_;
  device::DecodeArguments arguments_;
  unsigned decode_blocks_;
  unsigned combine_blocks_;
};

/// For any size of group, with and without batch invariance.
std::vector<runtime::KernelSource> decode_sources(Problem problem);

}  // namespace tileattn::cuda
