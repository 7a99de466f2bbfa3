#include "cuda/backward/backward.hpp"

#include "cuda/backward/ampere_backward.hpp"
#include "cuda/backward/backward_arguments.hpp"
#include "cuda/backward/hopper_backward.hpp"
#include "cuda/backward/key_shares.hpp"
#include "cuda/backward/side_gradients.hpp"
#include "cuda/common/problem_class.hpp"
#include "cuda/configs/families.hpp"
#include "cuda/configs/selection.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/hopper_maps.hpp"
#include "cuda/packing.hpp"
#include "device/shared/hopper_rules.hpp"
#include "runtime/gpu.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

/// What keeps the problem from the Hopper family, or null.
const char* obstacle_to_hopper(const BackwardProblem& problem, const runtime::Gpu& gpu) {
  static_assert(device::hopper::kLargestHeadDim == 256);
  if (best_family_for(gpu) != Family::hopper) return "needs compute capability 9.0";
  if (d_head_of(problem) > device::hopper::kLargestHeadDim) return "takes head dims up to 256";
  if (!suits_hopper(problem) || !suits_tma(problem.d_out)) {
    return "needs strides of q, k, v and d_out from 0 to 2^39";
  }
  return nullptr;
}

Family family_for(const BackwardProblem& problem, const KernelChoice& choice,
                  const runtime::Gpu& gpu) {
  const std::optional<Family> named = named_family(choice);
  if (named == Family::ampere) return Family::ampere;
  const char* obstacle = obstacle_to_hopper(problem, gpu);
  if (obstacle == nullptr) return Family::hopper;
  if (named) {
    refuse("the hopper family ", obstacle,
           "; name the ampere family, or leave the config to the library");
  }
  return Family::ampere;
}

/// Queues dQ, and the dK and dV of the keys that belong to a sequence.
device::BackwardProblem launch_main_gradients(const BackwardProblem& problem,
                                              const device::DkvSplits& splits,
                                              const KernelChoice& choice, const runtime::Gpu& gpu,
                                              void* stream) {
  if (problem.empty() || problem.seq_k == 0) {
    const auto on_device =
        backward_problem(problem, splits, static_cast<std::byte*>(problem.workspace));
    if (!problem.empty()) prepare_backward(problem, on_device, nullptr, gpu, stream);
    return on_device;
  }
  return family_for(problem, choice, gpu) == Family::hopper
             ? launch_hopper_backward(problem, splits, gpu, stream)
             : launch_ampere_backward(problem, splits, gpu, stream);
}

}  // namespace

std::size_t backward_workspace_bytes(const BackwardProblem& problem, const KernelChoice& choice) {
  if (problem.empty()) return 0;
  const runtime::Gpu& gpu = runtime::gpu(problem.device.index);
  return kTileCounterBytes + bytes_of_shares(problem, key_shares(problem, gpu)) +
         (family_for(problem, choice, gpu) == Family::hopper
              ? hopper_backward_workspace_bytes(problem)
              : ampere_backward_workspace_bytes(problem));
}

void backward(BackwardProblem problem, const KernelChoice& choice, void* stream) {
  const runtime::Gpu& gpu = runtime::gpu_for(problem.device.index, stream);
  count_sequences(problem, gpu, stream);
  if (problem.workspace != nullptr) {
    problem.workspace = static_cast<std::byte*>(problem.workspace) + kTileCounterBytes;
  }
  const device::DkvSplits splits = key_shares(problem, gpu);
  const device::BackwardProblem on_device =
      launch_main_gradients(writing_shares(problem, splits), splits, choice, gpu, stream);
  launch_side_gradients(problem, on_device, gpu, stream);
}

std::vector<BackwardKernel> backward_kernels(const Problem& problem, Family family,
                                             const runtime::Gpu& gpu) {
  std::vector<BackwardKernel> kernels = side_gradient_kernels(problem);
  if (problem.empty()) return kernels;
  kernels.push_back(preparing_kernel(problem));
  const std::vector<BackwardKernel> of_family = family == Family::hopper
                                                    ? hopper_backward_kernels(problem)
                                                    : ampere_backward_kernels(problem, gpu);
  kernels.insert(kernels.end(), of_family.begin(), of_family.end());
  return kernels;
}

}  // namespace tileattn::cuda
