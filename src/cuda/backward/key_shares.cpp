#include "cuda/backward/key_shares.hpp"

#include <algorithm>
#include <cstdint>

#include "cuda/backward/backward_arguments.hpp"
#include "cuda/common/problem_class.hpp"

namespace tileattn::cuda {
namespace {

using std::int64_t;

int64_t key_rows(const Problem& problem) {
  return (problem.packed() ? 1 : problem.batch) * problem.seq_k;
}

/// How many shares would give each SM two tiles. Two half tiles would take as long as a whole one.
int wanted_shares(const Problem& problem, const runtime::Gpu& gpu) {
  const int64_t tile_rows = d_head_of(problem) <= 128 ? 128 : 64;
  const int64_t blocks = problem.packed()
                             ? problem.seq_k / tile_rows + 1
                             : problem.batch * device::ceil_div(problem.seq_k, tile_rows);
  const double full_tiles =
      static_cast<double>(blocks * problem.kv_heads) * (is_triangular(problem) ? 0.5 : 1);
  const auto splits = static_cast<int>(2 * gpu.sm_count / full_tiles);
  return splits > 2 ? splits : 1;
}

}  // namespace

device::DkvSplits key_shares(const Problem& problem, const runtime::Gpu& gpu) {
  constexpr int64_t kFewestRows = 512;  // of Q, to be worth a share's own K, V, dK and dV
  constexpr int64_t kSlotRows = device::StatsTable::kSlotRows;
  if (problem.empty() || problem.seq_k == 0) return {};

  const int64_t group = problem.heads / problem.kv_heads;
  const int64_t queries = problem.max_seqlen_q.value_or(problem.seq_q);
  const int64_t most =
      std::clamp<int64_t>(group * queries / kFewestRows, 1, wanted_shares(problem, gpu));
  int64_t of_heads = std::min(most, group);
  while (group % of_heads != 0) --of_heads;
  const int64_t of_queries = most / of_heads;
  return {.count = static_cast<int>(of_heads * of_queries),
          .query_heads = static_cast<int>(group / of_heads),
          .query_parts = device::Divisor(static_cast<int>(of_queries)),
          .part_rows =
              static_cast<int>(device::round_up(device::ceil_div(queries, of_queries), kSlotRows))};
}

std::size_t bytes_of_shares(const Problem& problem, const device::DkvSplits& splits) {
  if (splits.count == 1) return 0;
  return key_rows(problem) * problem.kv_heads * splits.count * (problem.dim + problem.dim_v) *
         device::bytes_of(device::element_of(problem));
}

BackwardProblem writing_shares(BackwardProblem problem, const device::DkvSplits& splits) {
  if (splits.count == 1) return problem;
  const auto take = [&](int64_t dim) {
    const int64_t row = problem.kv_heads * splits.count * dim;
    const Rows<void> rows{problem.workspace, problem.packed() ? 0 : problem.seq_k * row, row, dim};
    problem.workspace = static_cast<std::byte*>(problem.workspace) +
                        key_rows(problem) * row * device::bytes_of(device::element_of(problem));
    return rows;
  };
  problem.d_k = take(problem.dim);
  problem.d_v = take(problem.dim_v);
  return problem;
}

}  // namespace tileattn::cuda
