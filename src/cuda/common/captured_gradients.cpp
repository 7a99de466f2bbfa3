// The launches for the gradients of the arrays that a score function captures.
#include <algorithm>
#include <bit>

#include "core/function/program.hpp"
#include "cuda/common/backward.hpp"
#include "device/shared/captured_arguments.hpp"

namespace tileattn::cuda {
namespace {

using device::CapturedPass;
using device::CapturedSums;
using device::RoundSumsArguments;
using std::int64_t;

static_assert(CapturedSums::kMostArrays >= kMostWords / 2);

constexpr KernelTemplate kCapturedGradients{"captured_gradients", "common/captured_gradients.cuh",
                                            "CapturedGradients<BackwardConfig{$config}, $variant>"};
constexpr KernelTemplate kRoundSums{"round_sums", "common/round_sums.cuh", "RoundSums"};

const KernelSpec kRounding{
    .kind = &kRoundSums, .threads = RoundSumsArguments::kThreads, .needs_l1 = true};

void round_sums(const runtime::Kernel& kernel, const RoundSumsArguments& arguments,
                const Call& call) {
  if (arguments.count == 0) return;
  kernel.launch(device::ceil_div<int64_t>(arguments.count, RoundSumsArguments::kThreads),
                &arguments, call.stream);
}

CapturedSums sums_at(char* data, const Call& call) {
  CapturedSums sums{data, {}};
  for (int array = 0; const std::optional<View>& gradient : call.backward().d_captured) {
    sums.firsts[array + 1] = sums.firsts[array] + static_cast<device::u32>(entries_of(gradient));
    ++array;
  }
  return sums;
}

}  // namespace

void BackwardWorkspace::add_captured_gradients(Plan& plan) const {
  using Tiles = device::BiasGradientArguments;
  const ProblemShape& shape = plan.shape;
  if (shape.captured_entries >> 32 != 0) {
    refuse("the arrays that score_mod captures have ", shape.captured_entries,
           " entries that need a gradient, but a GPU takes fewer than 2^32");
  }
  const bool has_terms = shape.features.score_mod;
  const int64_t bytes =
      CapturedSums::kBoundsBytes + shape.captured_entries * int64_t{sizeof(double)};
  const int64_t start = has_terms ? plan.take_workspace(bytes) : 0;
  if (has_terms) {
    plan.launches.push_back(
        {kRounding, [=](const runtime::Kernel& kernel, const Call& call) {
           round_sums(kernel, {nullptr, call.workspace() + start, bytes / device::kFloatBytes},
                      call);
         }});
    device::Variant variant = with_any_window(shape.variant());
    variant.slim_values = false;
    const TileGrid grid = query_grid(shape, Tiles::kTile);
    // A lane's terms for one load add up to less than twice the bound.
    const auto lanes = static_cast<std::uint64_t>(grid.tiles()) * Tiles::kThreads;
    const auto room =
        6 * static_cast<double>(std::bit_ceil(lanes * shape.programs.score->partials.size()));
    const auto add = [=, *this](const runtime::Kernel& kernel, const Call& call) {
      device::CapturedGradientArguments arguments{this->arguments(call), grid.order(1),
                                                  sums_at(call.workspace() + start, call),
                                                  CapturedPass::plain, room};
      if (call.backward().deterministic) {
        arguments.pass = CapturedPass::bounding;
        kernel.launch(grid.tiles(), &arguments, call.stream);
        arguments.pass = CapturedPass::exact;
      }
      kernel.launch(grid.tiles(), &arguments, call.stream);
    };
    plan.launches.push_back({backward_kernel(kCapturedGradients, {shape.element()}, variant,
                                             Tiles::kThreads, Tiles::shared_bytes(shape.element())),
                             add});
  }
  const auto write = [=](const runtime::Kernel& kernel, const Call& call) {
    const CapturedSums sums = sums_at(call.workspace() + start, call);
    for (int array = 0; const std::optional<View>& gradient : call.backward().d_captured) {
      const char* const first = has_terms ? sums.at(array++, 0) : nullptr;
      if (gradient)
        round_sums(kernel, {first, static_cast<char*>(gradient->data), entries_of(gradient)}, call);
    }
  };
  plan.launches.push_back({kRounding, write});
}

}  // namespace tileattn::cuda
