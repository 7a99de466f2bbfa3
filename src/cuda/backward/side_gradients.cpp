#include "cuda/backward/side_gradients.hpp"

#include <cstdint>

#include "core/describe.hpp"
#include "cuda/backward/backward_arguments.hpp"
#include "cuda/common/problem_class.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/variant.hpp"
#include "device/shared/backward_arguments.hpp"

namespace tileattn::cuda {
namespace {

using device::Batching;
using device::BiasGradientArguments;
using device::FinishKeyGradientsArguments;
using device::SinkGradientArguments;
using std::int64_t;

bool may_have_unused_keys(const Problem& problem) {
  return problem.empty() || problem.packed() || problem.key_range;
}

BackwardKernel finishing_kernel(const Problem& problem) {
  return {.name = "finish_key_gradients",
          .config = {element_of(problem)},
          .variant = {.batching = problem.packed() ? Batching::packed : Batching::ranged},
          .threads = FinishKeyGradientsArguments::kThreads,
          .shared_bytes = 0};
}

BackwardKernel sink_kernel(const Problem& problem) {
  return {.name = "sink_gradient",
          .config = {element_of(problem)},
          .variant = {},
          .threads = SinkGradientArguments::kThreads,
          .shared_bytes = SinkGradientArguments::kSharedBytes};
}

BackwardKernel bias_kernel(const Problem& problem) {
  // It masks every tile and checks every column, so one variant serves all masks and widths.
  device::Variant variant =
      with_any_window(variant_for(problem, Family::ampere, d_head_of(problem)));
  variant.narrow = variant.slim_values = variant.sinks = false;
  return {.name = "bias_gradient",
          .config = {element_of(problem)},
          .variant = variant,
          .threads = BiasGradientArguments::kThreads,
          .shared_bytes = BiasGradientArguments::shared_bytes(device::element_of(problem))};
}

void finish_key_gradients(const BackwardProblem& problem, const device::BackwardProblem& on_device,
                          const runtime::Gpu& gpu, void* stream) {
  constexpr int kRows = FinishKeyGradientsArguments::kRows;
  TileGrid grid = key_tile_grid(problem, kRows);
  grid.blocks = static_cast<int>(device::ceil_div<int64_t>(problem.seq_k, kRows));  // not slots
  if (grid.tiles() == 0) return;
  const FinishKeyGradientsArguments arguments{
      .problem = on_device,
      .d_k = in_bytes<char>(problem.d_k),
      .d_v = in_bytes<char>(problem.d_v),
      .splits = problem.empty() ? 0 : on_device.splits.count,
      .order = {grid.batch_size, grid.heads, grid.blocks, grid.heads}};
  finishing_kernel(problem).on(gpu).launch(grid.tiles(), &arguments, stream);
}

void sum_sink_gradient(const BackwardProblem& problem, const device::BackwardProblem& on_device,
                       const runtime::Gpu& gpu, void* stream) {
  const SummedGradient& gradient = problem.d_sinks;
  const SinkGradientArguments arguments{
      .stats = on_device.stats,
      .batch_size =
          problem.empty() ? 0 : tile_grid(problem, device::StatsTable::kSlotRows).batch_size,
      .gradient = static_cast<char*>(gradient.data),
      .stride = gradient.head_stride * static_cast<int64_t>(size_of(gradient.dtype)),
      .is_fp32 = gradient.dtype == DType::fp32};
  sink_kernel(problem).on(gpu).launch(problem.heads, &arguments, stream);
}

void sum_bias_gradient(const BackwardProblem& problem, const device::BackwardProblem& on_device,
                       const runtime::Gpu& gpu, void* stream) {
  constexpr int64_t kTile = BiasGradientArguments::kTile;
  const SummedGradient& gradient = problem.d_bias;
  int64_t blocks = 1;  // which memory for the gradient keeps far below 2^31
  const auto axis = [&](int64_t size, int64_t stride) {
    const device::BiasAxis result{static_cast<int>(size),
                                  stride * static_cast<int64_t>(size_of(gradient.dtype))};
    blocks *= result.splits();
    return result;
  };
  const BiasGradientArguments arguments{
      .problem = on_device,
      .batch = axis(problem.batch, gradient.batch_stride),
      .heads = axis(problem.heads, gradient.head_stride),
      .queries = axis(device::ceil_div(problem.seq_q, kTile), gradient.row_stride),
      .keys = axis(device::ceil_div(problem.seq_k, kTile), gradient.key_stride),
      .gradient = static_cast<char*>(gradient.data),
      .is_fp32 = gradient.dtype == DType::fp32};
  bias_kernel(problem).on(gpu).launch(blocks, &arguments, stream);
}

}  // namespace

void launch_side_gradients(const BackwardProblem& problem, const device::BackwardProblem& on_device,
                           const runtime::Gpu& gpu, void* stream) {
  if (may_have_unused_keys(problem) || on_device.splits.count > 1) {
    finish_key_gradients(problem, on_device, gpu, stream);
  }
  if (problem.d_sinks) sum_sink_gradient(problem, on_device, gpu, stream);
  if (problem.d_bias) sum_bias_gradient(problem, on_device, gpu, stream);
}

std::vector<BackwardKernel> side_gradient_kernels(const Problem& problem) {
  std::vector<BackwardKernel> kernels{finishing_kernel(problem)};
  if (problem.sinks) kernels.push_back(sink_kernel(problem));
  if (problem.bias) kernels.push_back(bias_kernel(problem));
  return kernels;
}

}  // namespace tileattn::cuda
