#include "cuda/paged.hpp"

namespace tileattn::cuda {

std::size_t paged_workspace_bytes(const Problem& /*problem*/) { return 0; }

void attention_paged(const Problem& /*problem*/, const KernelChoice& /*choice*/, void* /*stream*/) {
}

}  // namespace tileattn::cuda
