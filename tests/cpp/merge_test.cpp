// What only C++ can ask of merge(): outputs in any layout, and the caller's own workspace.
#include "tileattn/merge.hpp"

#include <array>
#include <cmath>
#include <vector>

#include "expect_error.hpp"

namespace tileattn {
namespace {

using test::Refuses;
using testing::Each;
using testing::FloatNear;
using testing::Pointwise;

constexpr float kUntouched = -7;

/// Two packed parts of 2 tokens, 1 head and dim 2. The first has 1/4 of the probability in one row,
/// 3/4 in the next.
class Merge : public testing::Test {
 protected:
  static View out_at(float* data) { return View::contiguous(data, DType::fp32, {2, 1, 2}); }
  static View lse_at(float* data) { return View::contiguous(data, DType::fp32, {1, 2}); }

  auto merging() {
    return [this] { tileattn::merge(outs, lses, out, lse, options); };
  }

  /// Only the checks look at such views.
  void pretend_many_parts_on_a_gpu() {
    outs.resize(33, outs[0]);
    lses.resize(33, lses[0]);
    for (ConstView& view : outs) view.device = Device::cuda();
    for (ConstView& view : lses) view.device = Device::cuda();
    out.device = lse.device = Device::cuda();
  }

  std::array<float, 8> values{4, 8, 12, 16, 0, -8, 4, 0};
  std::array<float, 4> logs{0, std::log(3.0F), std::log(3.0F), 0};
  std::vector<float> memory = std::vector<float>(32, kUntouched);

  std::vector<ConstView> outs{out_at(values.data()), out_at(&values[4])};
  std::vector<ConstView> lses{lse_at(logs.data()), lse_at(&logs[2])};
  View out = out_at(memory.data());
  View lse = lse_at(&memory[4]);
  MergeOptions options;
};

TEST_F(Merge, WritesStridedOutputsAndNothingBetween) {
  out.strides = {2, 0, 6};
  lse = {&memory[5], DType::fp32, {1, 2}, {0, -2}, Device::cpu()};
  merging()();
  std::vector<float> expected{1,  kUntouched, 10, std::log(4.0F), kUntouched, std::log(4.0F),
                              -4, kUntouched, 12};
  expected.resize(memory.size(), kUntouched);
  EXPECT_THAT(memory, Pointwise(FloatNear(1e-5F), expected));
}

TEST_F(Merge, RefusesOutputsThatDoNotFit) {
  const View good = out;
  out.shape = {2, 1, 1};
  EXPECT_THAT(merging(), Refuses("out has shape (2, 1, 1), but it must be (2, 1, 2)"));
  (out = good).dtype = DType::bf16;
  EXPECT_THAT(merging(), Refuses("out has dtype bf16, but it must be fp32", Error::Kind::type));
  (out = good).device = Device::cuda(1);
  EXPECT_THAT(merging(), Refuses("out is on cuda:1, but outs[0] is on cpu"));
  (out = good).data = reinterpret_cast<char*>(memory.data()) + 2;
  EXPECT_THAT(merging(), Refuses("must be aligned to 4 bytes"));
  (out = good).data = nullptr;
  EXPECT_THAT(merging(), Refuses("its data is null"));
  EXPECT_THAT(memory, Each(kUntouched));
}

TEST_F(Merge, RefusesOutputsThatOverlap) {
  lse = lse_at(&memory[3]);
  EXPECT_THAT(merging(), Refuses("lse overlaps out"));
  lse = lse_at(&logs[2]);
  EXPECT_THAT(merging(), Refuses("lse overlaps lses[1]"));
  out.strides = {1, 0, 1};
  EXPECT_THAT(merging(), Refuses("out has shape (2, 1, 2) and strides (1, 0, 1), so its elements"));
  out = out_at(values.data());
  EXPECT_THAT(merging(), Refuses("out overlaps outs[0]"));
  EXPECT_THAT(memory, Each(kUntouched));
}

TEST_F(Merge, RefusesNoParts) {
  outs.clear();
  lses.clear();
  EXPECT_THAT(merging(), Refuses("outs is empty"));
}

TEST_F(Merge, NeedsAWorkspaceOnlyForManyPartsOnAGpu) {
  pretend_many_parts_on_a_gpu();
  EXPECT_EQ(merge_workspace_bytes(std::span(outs).subspan(1), std::span(lses).subspan(1)), 0);
  EXPECT_EQ(merge_workspace_bytes(outs, lses), 48);
  EXPECT_THAT(merging(), Refuses("workspace has 0 bytes, but merging 33 parts on a GPU needs 48"));
  const std::span bytes = std::as_writable_bytes(std::span(memory));
  options.workspace = bytes.subspan(20);
  EXPECT_THAT(merging(), Refuses("workspace overlaps lse"));
  options.workspace = bytes.subspan(26);
  EXPECT_THAT(merging(), Refuses("must be aligned to 4 bytes"));
}

TEST_F(Merge, RefusesMoreRowsThanAGpuCounts) {
  pretend_many_parts_on_a_gpu();
  outs[0].shape = {1 << 20, 1 << 11, 2};
  EXPECT_THAT(merging(), Refuses("at most 2^30 rows"));
}

}  // namespace
}  // namespace tileattn
