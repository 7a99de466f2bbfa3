// A workspace's size is asked for the whole GPU, and a call lays it out for its context's SMs.
#include <gtest/gtest.h>

#include <random>

#include "cuda/backward/key_shares.hpp"
#include "cuda/offline/features.hpp"
#include "cuda/serving/decode.hpp"
#include "cuda/tools/known_gpus.hpp"

namespace tileattn::cuda {
namespace {

TEST(Workspace, OfTheWholeGpuSufficesForAnyPartOfIt) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  const runtime::Gpu& whole = known_gpu("H100");
  int smaller = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    runtime::Gpu part = whole;
    part.sm_count = up_to(whole.sm_count);
    Problem problem = sample_of({DType::bf16, 32 << up_to(3), up_to(2) == 1});
    problem.batch = up_to(4);
    problem.kv_heads = up_to(4);
    problem.heads = problem.kv_heads * up_to(16);
    problem.seq_q = up_to(1 << up_to(14));
    problem.seq_k = up_to(1 << up_to(16));
    const auto expect_no_more = [&](auto bytes_on) {
      EXPECT_LE(bytes_on(part), bytes_on(whole)) << "trial " << trial;
      smaller += bytes_on(part) < bytes_on(whole) ? 1 : 0;
    };
    expect_no_more([&](auto& gpu) { return bytes_of_shares(problem, key_shares(problem, gpu)); });
    problem.seq_q = up_to(4);
    problem.batch_invariant = up_to(2) == 1;
    expect_no_more([&](auto& gpu) { return decode_workspace_bytes(problem, gpu); });
  }
  EXPECT_GT(smaller, 100);
}

}  // namespace
}  // namespace tileattn::cuda
