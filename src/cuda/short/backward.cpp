// The short family's backward pass: one kernel, and the final sums of d_bias and d_sinks.
#include <algorithm>
#include <cstdint>

#include "cuda/common/backward.hpp"
#include "cuda/common/cost.hpp"
#include "cuda/common/partial_sums.hpp"
#include "cuda/short/family.hpp"
#include "device/shared/short_arguments.hpp"

namespace tileattn::cuda::short_sequences {
namespace {

using device::ceil_div;
using device::ShortBackwardConfig;
using std::int64_t;

constexpr KernelTemplate kBackward{"short_backward", "short/backward.cuh",
                                   "ShortBackward<ShortBackwardConfig{$config}, $variant>"};

/// How the batch is divided among persistent blocks, of which each has one KV head.
class Schedule {
 public:
  Schedule(const ProblemShape& shape, const runtime::Gpu& gpu)
      : config(config_of(shape)),
        variant(variant_of(shape)),
        blocks_per_sm(config.blocks_in(gpu.shared_bytes_per_sm, variant)),
        shape_(shape),
        resident_(std::max(blocks_per_sm, 1) * gpu.sm_count) {}

  /// It never grows on a part of the GPU, so the workspace is sized by it.
  [[nodiscard]] int64_t most_splits() const {
    constexpr int64_t kMostWaves = 4;
    return std::clamp<int64_t>(kMostWaves * resident_ / shape_.kv_heads, 1, shape_.batch);
  }

  /// Among those that fill some number of waves, the one that ends first.
  [[nodiscard]] int64_t splits() const {
    int64_t best = 1;
    for (int64_t waves = 1, splits = 0; splits < most_splits(); ++waves) {
      splits = std::clamp<int64_t>(waves * resident_ / shape_.kv_heads, 1, most_splits());
      if (steps_in_turn(splits) < steps_in_turn(best)) best = splits;
    }
    return best;
  }

  /// A block's first loads are not hidden, and count as one more step.
  [[nodiscard]] int64_t steps_in_turn(int64_t splits) const {
    const int64_t steps = shape_.group() * ceil_div<int64_t>(shape_.seq_q, config.keys);
    return ceil_div(splits * shape_.kv_heads, resident_) *
           (ceil_div(shape_.batch, splits) * steps + 1);
  }

  ShortBackwardConfig config;
  device::Variant variant;
  int blocks_per_sm;

 private:
  static ShortBackwardConfig config_of(const ProblemShape& shape) {
    const device::ShortConfig tiles = config_for(shape);
    const bool has_one_step = shape.group() == 1 && shape.seq_q <= tiles.keys;
    const bool sums_batch = !shape.wants_d_bias || shape.d_bias_sums[0];
    return {tiles.element, tiles.d_head, tiles.keys,
            shape.batch_shares_bias && sums_batch && has_one_step};
  }

  static device::Variant variant_of(const ProblemShape& shape) {
    device::Variant variant = variant_for(shape);
    variant.windowed |= shape.ragged();
    return variant;
  }

  const ProblemShape& shape_;
  int64_t resident_;
};

}  // namespace

const char* backward_obstacle(const ProblemShape& shape, const runtime::Gpu& gpu) {
  if (Schedule(shape, gpu).config.shared_bytes() > gpu.shared_bytes_per_cta) {
    return "needs more shared memory for such a backward pass";
  }
  if (!shape.wants_d_bias) return nullptr;
  if ((shape.d_bias_sums[2] && shape.seq_q > 1) || (shape.d_bias_sums[3] && shape.seq_k > 1)) {
    return "sums the gradient of a bias only over sequences and heads";
  }
  const int64_t heads = (shape.d_bias_sums[0] ? 1 : shape.batch) * shape.heads;
  const bool is_countable = heads < (int64_t{1} << 30) / shape.seq_k / shape.seq_q;
  return is_countable ? nullptr : "counts the entries of a bias in 32 bits";
}

double backward_time(const ProblemShape& shape, runtime::Gpu gpu) {
  constexpr double kLaunch = 3;
  constexpr double kStep = 0.8;           // for a block that has its SM to itself,
  constexpr double kStepPerEntry = 2e-4;  // and more for each entry of its tile of K
  gpu.sm_count = kTypicalSms;
  const Schedule schedule(shape, gpu);
  const double step = kStep + kStepPerEntry * schedule.config.keys * shape.d_head();
  const bool writes_scores = shape.wants_d_bias && !schedule.config.keeps_bias;
  return kLaunch +
         std::max(static_cast<double>(schedule.steps_in_turn(schedule.splits())) * step,
                  memory_time(shape, writes_scores ? 2 * shape.seq_k * device::kFloatBytes : 0));
}

void add_backward_launches(Plan& plan, const runtime::Gpu& gpu) {
  const ProblemShape& shape = plan.shape;
  const Schedule schedule(shape, gpu);
  const ShortBackwardConfig config = schedule.config;
  const auto splits = static_cast<int>(schedule.splits());

  const auto bias_sums = [&](int64_t of_batch) {
    if (!shape.wants_d_bias) return PartialSums(&BackwardProblem::d_bias, {}, {});
    return PartialSums(
        &BackwardProblem::d_bias,
        {config.keeps_bias ? of_batch : shape.batch, shape.heads, shape.seq_q, shape.seq_k},
        shape.d_bias_sums);
  };
  const PartialSums d_bias = bias_sums(splits);
  const int64_t sink_terms =
      shape.wants_d_sinks ? ceil_div<int64_t>(shape.seq_q, device::ShortConfig::kStep) : 0;
  const PartialSums d_sinks(&BackwardProblem::d_sinks, {shape.batch, shape.heads, sink_terms, 1},
                            {true, false, true, true});
  const int64_t sinks_at = bias_sums(schedule.most_splits()).bytes();
  plan.workspace_bytes = sinks_at + d_sinks.bytes();
  const auto bias_memory = [](const Call& call) { return call.workspace(); };
  const auto sink_memory = [=](const Call& call) { return call.workspace() + sinks_at; };

  const KernelSpec backward{.kind = &kBackward,
                            .dtype = shape.dtype,
                            .tiles = {config.d_head, config.keys, config.keeps_bias ? 1 : 0},
                            .variant = schedule.variant,
                            .threads = 32 * config.warps(),
                            .shared_bytes = config.shared_bytes()};
  const device::Divisor kv_heads(static_cast<int>(shape.kv_heads));
  plan.launches = {{backward, [=](const runtime::Kernel& kernel, const Call& call) {
                      const device::ShortBackwardArguments arguments{
                          .problem = backward_arguments(call),
                          .d_lse = in_bytes<const char>(call.backward().d_lse, sizeof(float)),
                          .d_bias = d_bias.target(call, bias_memory(call)),
                          .d_sinks = d_sinks.target(call, sink_memory(call)),
                          .kv_heads = kv_heads,
                          .splits = splits};
                      kernel.launch(splits * kv_heads.value(), &arguments, call.stream);
                    }}};
  d_sinks.add_final_sum(plan, gpu.sm_count, sink_memory);
  d_bias.add_final_sum(plan, gpu.sm_count, bias_memory);
}

}  // namespace tileattn::cuda::short_sequences
