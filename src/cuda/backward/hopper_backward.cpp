#include "cuda/backward/hopper_backward.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "cuda/backward/backward_arguments.hpp"
#include "cuda/common/problem_class.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/hopper_maps.hpp"
#include "cuda/variant.hpp"
#include "device/shared/hopper_backward_rules.hpp"

namespace tileattn::cuda {
namespace {

namespace hopper = device::hopper;
using device::BackwardConfig;
using device::HopperBackwardArguments;
using std::int64_t;

constexpr int kWideThreads = 3 * hopper::kWarpgroupThreads;

bool is_fused(const Problem& problem) { return d_head_of(problem) <= hopper::kWidestFusedHead; }

device::Variant queries_variant(const Problem& problem) {
  device::Variant variant = variant_for(problem, Family::hopper, d_head_of(problem));
  variant.sinks = false;  // they are in the LSE
  return variant;
}

device::Variant keys_variant(const Problem& problem) {
  device::Variant variant = queries_variant(problem);
  variant.windowed = problem.lookback.has_value();  // these kernels mask spare keys anyway
  return variant;
}

// The tiles are from measurements on an H100.
BackwardKernel fused_kernel(const Problem& problem) {
  const device::Variant variant = keys_variant(problem);
  BackwardConfig config{
      .element = element_of(problem), .d_head = d_head_of(problem), .B_r = 64, .B_c = 128};
  config.stages = config.d_head == 128 ? 2 : 3;
  if (config.d_head <= 64 && !hopper::needs_room(variant)) {
    // A third warpgroup saves a third of the traffic in dQ, but wastes much of a short sequence.
    if (problem.max_seqlen_k.value_or(problem.seq_k) >= (problem.causal ? 384 : 1024)) {
      config.B_c = 192;
      config.stages = 4;
    } else {
      config.B_r = 128;
      config.stages = 2;
    }
  }
  return {"hopper_backward", config, variant,
          (config.B_c / hopper::kWarpgroupRows + 1) * hopper::kWarpgroupThreads,
          hopper::fused_shared_bytes(config, hopper::fused_kv_stages(config))};
}

BackwardKernel keys_kernel(const Problem& problem) {
  const BackwardConfig config{.element = element_of(problem),
                              .d_head = d_head_of(problem),
                              .B_r = 64,
                              .B_c = 64,
                              .stages = 2};
  const device::Variant variant = keys_variant(problem);
  return {"hopper_backward_keys", config, variant, kWideThreads,
          hopper::keys_shared_bytes(config, variant)};
}

BackwardKernel queries_kernel(const Problem& problem) {
  const int d_head = d_head_of(problem);
  const BackwardConfig config{.element = element_of(problem),
                              .d_head = d_head,
                              .B_r = 128,
                              .B_c = 64,
                              .stages = 2,
                              .v_stages = d_head == 256 ? 1 : 2};
  const device::Variant variant = queries_variant(problem);
  return {"hopper_backward_queries", config, variant, kWideThreads,
          hopper::queries_shared_bytes(config, variant)};
}

/// Offsets from the first line that begins in the workspace.
struct Workspace {
  static constexpr int64_t kLineBytes = 128;

  explicit Workspace(const Problem& problem) {
    const int64_t records = stats_records(problem);
    const auto in_lines = [](int64_t bytes) { return device::round_up(bytes, kLineBytes); };
    stats = in_lines((1 + records) * int64_t{sizeof(std::uint32_t)});
    dq_sums = stats + in_lines(stats_bytes(problem));
    const bool has_sums = is_fused(problem) && problem.seq_k > fused_kernel(problem).config.B_c;
    const int64_t rows = (problem.packed() ? 1 : problem.batch) * problem.heads * problem.seq_q;
    end = dq_sums + (has_sums ? rows * d_head_of(problem) * int64_t{sizeof(float)} : 0);
  }

  int64_t stats;  // after the counters
  int64_t dq_sums;
  int64_t end;
};

/// How many KV heads run side by side in the fused kernel. A job must begin a little after the one
/// whose dQ it adds to, and the other heads' jobs fill that time. But the longer it is, the more of
/// Q, dO and dQ must stay in the L2.
int heads_abreast(const Problem& problem, int splits, int all_heads, int sms) {
  constexpr double kElementsApart = 90 * 128;  // of Q
  if (problem.lookback.value_or(problem.seq_k) < problem.seq_k / 2) {
    return 1;  // the window staggers them
  }
  auto queries = static_cast<double>(problem.max_seqlen_q.value_or(problem.seq_q));
  if (problem.packed()) queries /= 2;
  if (problem.causal) queries /= 2;
  const int64_t row_elements = problem.heads / problem.kv_heads * d_head_of(problem);
  const double job_elements = std::max(queries, 1.0) * static_cast<double>(row_elements) / splits;
  const auto wanted =
      static_cast<int>(std::min<double>(std::ceil(sms * kElementsApart / job_elements), all_heads));
  return device::ceil_div(all_heads, all_heads / wanted);  // so that the last section is wide too
}

void launch(const BackwardKernel& plan, const BackwardProblem& problem,
            HopperBackwardArguments& arguments, const runtime::Gpu& gpu, void* stream) {
  const runtime::Kernel& kernel = plan.on(gpu);
  const MapMaker maps{problem, kernel, plan.config.d_head};
  maps.like_q(arguments.q, problem.q, problem.dim, plan.config.B_r);
  maps.like_k(arguments.k, problem.k, problem.dim, plan.config.B_c);
  maps.like_k(arguments.v, problem.v, problem.dim_v, plan.config.B_c);
  maps.like_q(arguments.d_out, problem.d_out, problem.dim_v, plan.config.B_r);
  kernel.launch(std::min<unsigned>(arguments.tiles, gpu.sm_count), &arguments, stream,
                {.is_dependent = true});
}

}  // namespace

std::vector<BackwardKernel> hopper_backward_kernels(const Problem& problem) {
  if (is_fused(problem)) return {fused_kernel(problem)};
  return {keys_kernel(problem), queries_kernel(problem)};
}

std::size_t hopper_backward_workspace_bytes(const BackwardProblem& problem) {
  return Workspace(problem).end + Workspace::kLineBytes;
}

device::BackwardProblem launch_hopper_backward(const BackwardProblem& problem,
                                               const device::DkvSplits& splits,
                                               const runtime::Gpu& gpu, void* stream) {
  const Workspace parts(problem);
  auto* start = static_cast<std::byte*>(problem.workspace);
  start += -reinterpret_cast<std::uintptr_t>(start) % Workspace::kLineBytes;
  auto* const counters = reinterpret_cast<std::uint32_t*>(start);

  HopperBackwardArguments arguments{};
  arguments.problem = backward_problem(problem, splits, start + parts.stats, problem.packed());
  const BackwardKernel by_keys = is_fused(problem) ? fused_kernel(problem) : keys_kernel(problem);
  const TileGrid keys = key_tile_grid(problem, by_keys.config.B_c, splits.count);
  prepare_backward(problem, arguments.problem, counters + 1, gpu, stream);

  arguments.tiles = keys.tiles();
  arguments.tiles_taken = counters;
  if (is_fused(problem)) {
    const int64_t row_bytes = by_keys.config.d_head * int64_t{sizeof(float)};
    const int64_t head_bytes = problem.seq_q * row_bytes;
    arguments.order = {
        keys.batch_size, keys.heads, keys.blocks,
        heads_abreast(problem, splits.count, keys.batch_size * keys.heads, gpu.sm_count)};
    arguments.contributions = counters + 1;
    arguments.dq_sums = {reinterpret_cast<char*>(start + parts.dq_sums),
                         problem.packed() ? 0 : problem.heads * head_bytes, head_bytes, row_bytes};
    arguments.is_ordered = problem.deterministic;
    launch(by_keys, problem, arguments, gpu, stream);
    return arguments.problem;
  }

  arguments.order = {
      keys.batch_size, keys.heads, keys.blocks,
      problem.causal ? std::clamp(gpu.sm_count / keys.blocks, 1, keys.batch_size * keys.heads) : 1};
  launch(by_keys, problem, arguments, gpu, stream);

  const BackwardKernel by_queries = queries_kernel(problem);
  const TileGrid queries = tile_grid(problem, by_queries.config.B_r);
  arguments.order = tile_order(problem, queries, gpu);
  arguments.tiles = queries.tiles();
  arguments.tiles_taken = counters + 1;
  launch(by_queries, problem, arguments, gpu, stream);
  return arguments.problem;
}

}  // namespace tileattn::cuda
