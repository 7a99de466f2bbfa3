// Finds the blocks that a mask function keeps, wholly or in part.
#include <algorithm>
#include <array>
#include <atomic>

#include "cpu/backend.hpp"
#include "cpu/mask_mod.hpp"
#include "util/threads.hpp"

namespace tileattn::cpu {
namespace {

constexpr BlockSize kClassified;

/// Enough to be worth waking a thread for.
constexpr std::int64_t kMinBlocksPerThread = 64;

/// `index` counts the rows of blocks of all sequences and heads.
void classify_row(const ClassifyProblem& problem, std::int64_t index, MaskMod& mask_mod) {
  const Axes& shape = problem.shape;
  const std::int64_t query = index % shape[2] * kClassified.queries;
  ScoreBlock block{.batch = index / shape[2] / shape[1],
                   .q_offset = problem.q_offset,
                   .first_head = index / shape[2] % shape[1],
                   .heads = 1,
                   .rows = {query, std::min(query + kClassified.queries, problem.seq_q)},
                   .keys = {}};
  std::array<std::uint32_t, kClassified.queries * kClassified.keys / MaskMod::kKeysPerWord>
      unread{};
  for (std::int64_t column = 0; column < shape[3]; ++column) {
    poll_interrupt();
    const std::int64_t key = column * kClassified.keys;
    block.keys = {key, std::min(key + kClassified.keys, problem.seq_k)};
    const Coverage coverage = mask_mod.evaluate(block, key, unread.data(), kClassified.queries);
    problem.keep[index * shape[3] + column] = coverage != Coverage::none ? 1 : 0;
    problem.full[index * shape[3] + column] = coverage == Coverage::all ? 1 : 0;
  }
}

}  // namespace

void classify_blocks(const ClassifyProblem& problem) {
  const Axes& shape = problem.shape;
  const std::int64_t rows = shape[0] * shape[1] * shape[2];
  const std::int64_t worthwhile = std::min(rows, rows * shape[3] / kMinBlocksPerThread);
  std::atomic<std::int64_t> claimed = 0;
  run_on_threads(static_cast<int>(std::clamp<std::int64_t>(worthwhile, 1, thread_count())), [&] {
    const DefaultFloatingPointMode mode;
    MaskMod mask_mod(problem.mask_mod);
    for (std::int64_t row = claimed++; row < rows; row = claimed++)
      classify_row(problem, row, mask_mod);
  });
}

}  // namespace tileattn::cpu
