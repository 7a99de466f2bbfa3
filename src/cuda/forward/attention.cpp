#include "cuda/forward/attention.hpp"

#include <cstdint>

#include "cuda/configs/families.hpp"
#include "cuda/configs/selection.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/hopper_maps.hpp"
#include "cuda/packing.hpp"
#include "cuda/serving/decode.hpp"
#include "runtime/gpu.hpp"
#include "runtime/stream_counter.hpp"

namespace tileattn::cuda {
namespace {

/// A counter costs an allocation and a memset, which pay only if there are many tiles to spread.
bool has_many_uneven_tiles(const Problem& problem) {
  constexpr std::int64_t kTileRows = 128;
  constexpr std::int64_t kFewTiles = 256;
  const std::int64_t tiles_per_head =
      problem.packed() ? problem.seq_q / kTileRows + problem.batch
                       : problem.batch * device::ceil_div(problem.seq_q, kTileRows);
  return problem.ragged() && tiles_per_head > kFewTiles / problem.heads;
}

}  // namespace

bool is_decoded(const Problem& problem, const KernelChoice& choice) {
  return suits_decode(problem) && !named_family(choice);
}

std::size_t attention_workspace_bytes(const Problem& problem, const KernelChoice& choice,
                                      std::optional<void*> stream) {
  if (is_decoded(problem, choice)) {
    return decode_workspace_bytes(problem, runtime::gpu(problem.device.index));
  }
  const bool needs_counter =
      has_many_uneven_tiles(problem) && (!stream || runtime::is_recording(*stream));
  return needs_counter || is_worth_counting(problem) ? kTileCounterBytes : 0;
}

void attention(Problem problem, const KernelChoice& choice, void* stream) {
  const runtime::Gpu& gpu = runtime::gpu_for(problem.device.index, stream);
  if (problem.workspace != nullptr && is_decoded(problem, choice)) {
    const DecodeLaunch decode(problem, gpu, false);
    decode.launch_pieces(stream);
    return decode.launch_combining(stream);
  }
  const ProblemClass kind = class_of(problem);
  Selection selection = select(kind, gpu, choice);
  if (selection.config.family() == Family::hopper && !suits_hopper(problem) &&
      !named_family(choice)) {
    selection = tuned_or_default(kind, gpu, Family::ampere);
  }
  count_sequences(problem, gpu, stream);
  launch_forward(problem, config_for(problem, selection), gpu, stream);
}

}  // namespace tileattn::cuda
