#include "cuda/backward/backward.hpp"

#include "core/text.hpp"
#include "cuda/backward/ampere_backward.hpp"
#include "cuda/backward/backward_arguments.hpp"
#include "cuda/backward/hopper_backward.hpp"
#include "cuda/backward/key_shares.hpp"
#include "cuda/backward/side_gradients.hpp"
#include "cuda/configs/families.hpp"
#include "cuda/configs/problem_class.hpp"
#include "cuda/configs/selection.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/hopper_maps.hpp"
#include "cuda/packing.hpp"
#include "device/shared/hopper_rules.hpp"
#include "runtime/card.hpp"

namespace tileattn::cuda {
namespace {

/// What keeps the problem from the Hopper family, or null.
const char* obstacle_to_hopper(const BackwardProblem& problem, const runtime::Card& card) {
  static_assert(device::hopper::kLargestHeadDim == 256);
  if (best_family_for(card) != Family::hopper) return "needs compute capability 9.0";
  if (d_head_of(problem) > device::hopper::kLargestHeadDim) return "takes head dims up to 256";
  if (!suits_hopper(problem) || !suits_tma(problem.d_out)) {
    return "needs strides of q, k, v and d_out from 0 to 2^39";
  }
  return nullptr;
}

Family family_for(const BackwardProblem& problem, const KernelChoice& choice,
                  const runtime::Card& card) {
  const std::optional<Family> named = named_family(choice);
  if (named == Family::ampere) return Family::ampere;
  const char* obstacle = obstacle_to_hopper(problem, card);
  if (obstacle == nullptr) return Family::hopper;
  if (named) {
    refuse("the hopper family ", obstacle,
           "; name the ampere family, or leave the config to the library");
  }
  return Family::ampere;
}

/// Queues dQ, and the dK and dV of the keys that belong to a sequence.
device::BackwardProblem launch_main_gradients(const BackwardProblem& problem,
                                              const device::KeyShares& shares,
                                              const KernelChoice& choice, const runtime::Card& card,
                                              void* stream) {
  if (problem.empty() || problem.seq_k == 0) {
    const auto on_device =
        backward_problem(problem, shares, static_cast<std::byte*>(problem.workspace));
    if (!problem.empty()) prepare_backward(problem, on_device, nullptr, card, stream);
    return on_device;
  }
  return family_for(problem, choice, card) == Family::hopper
             ? launch_hopper_backward(problem, shares, card, stream)
             : launch_ampere_backward(problem, shares, card, stream);
}

}  // namespace

std::size_t backward_workspace_bytes(const BackwardProblem& problem, const KernelChoice& choice) {
  if (problem.empty()) return 0;
  const runtime::Card& card = runtime::card(problem.device.index);
  return kTileCounterBytes + bytes_of_shares(problem, key_shares(problem, card)) +
         (family_for(problem, choice, card) == Family::hopper
              ? hopper_backward_workspace_bytes(problem)
              : ampere_backward_workspace_bytes(problem));
}

void backward(BackwardProblem problem, const KernelChoice& choice, void* stream) {
  const runtime::Card& card = runtime::card_for(problem.device.index, stream);
  count_sequences(problem, card, stream);
  if (problem.workspace != nullptr) {
    problem.workspace = static_cast<std::byte*>(problem.workspace) + kTileCounterBytes;
  }
  const device::KeyShares shares = key_shares(problem, card);
  const device::BackwardProblem on_device =
      launch_main_gradients(writing_shares(problem, shares), shares, choice, card, stream);
  launch_side_gradients(problem, on_device, card, stream);
}

std::vector<BackwardKernel> backward_kernels(const Problem& problem, Family family,
                                             const runtime::Card& card) {
  std::vector<BackwardKernel> kernels = side_gradient_kernels(problem);
  if (problem.empty()) return kernels;
  kernels.push_back(preparing_kernel(problem));
  const std::vector<BackwardKernel> of_family = family == Family::hopper
                                                    ? hopper_backward_kernels(problem)
                                                    : ampere_backward_kernels(problem, card);
  kernels.insert(kernels.end(), of_family.begin(), of_family.end());
  return kernels;
}

}  // namespace tileattn::cuda
