#include "probe.hpp"

namespace tileattn::conformance {
namespace {

constexpr int kGroup = 4 * kLanes;

// 384 threads start with 168 registers each. The third group takes no part in the barrier.
const Probe<> kRoles("roles",
                     {.threads = 3 * kGroup, .shared_bytes = kGroup * 16, .needs_hopper = true}, R"(
    const u32 group = ptx::broadcast(thread / 128);
    if (group == 0) {
      ptx::shrink_registers_to<24>();
      ptx::store_shared(ptx::shared_memory() + 16 * thread, Chunk{{in[thread]}});
      ptx::arrive_named(3, 256);
    } else {
      ptx::grow_registers_to<240>();
      if (group == 2) return;
      ptx::sync_named(3, 256);
      out[thread - 128] = ptx::load_shared(ptx::shared_memory() + 16 * (255 - thread)).pairs[0];
    }
)");

TEST(Warpgroup, ANamedBarrierWaitsForThoseWhoOnlyArrive) {
  if (!kRoles.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  const Words in = distinct_words(kGroup);
  kRoles.expect(in, Words(in.rbegin(), in.rend()));
}

}  // namespace
}  // namespace tileattn::conformance
