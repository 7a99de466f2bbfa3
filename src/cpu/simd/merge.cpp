// Merges partial results by their LSEs.
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>

#include "cpu/backend.hpp"
#include "util/threads.hpp"

// Merging costs little beside the attention that it follows, so one build serves every processor.
#define TILEATTN_ISA baseline
#include "cpu/simd/strided.hpp"

namespace tileattn::cpu {
namespace {

using baseline::Floats;
using baseline::Index;
using baseline::kInfinity;
using baseline::kLanes;
using device::MergePart;
using MergeRow = device::MergeRow<Index>;

constexpr Index kColumnsAtOnce = 128;
/// Enough to be worth waking a thread for.
constexpr Index kElementsPerTask = 1 << 16;

float lse_of(const MergePart& part, MergeRow row) {
  return *reinterpret_cast<const float*>(part.lse.at(row));
}

template <class Element>
void merge_row(const MergeProblem& problem, MergeRow row) {
  constexpr Index kElementBytes = sizeof(Element);
  float max_lse = -kInfinity;
  for (const MergePart& part : problem.parts) max_lse = std::max(max_lse, lse_of(part, row));
  float total = 0;
  for (const MergePart& part : problem.parts) {
    if (const float lse = lse_of(part, row); lse != -kInfinity) total += std::exp(lse - max_lse);
  }
  *reinterpret_cast<float*>(problem.result.lse.at(row)) =
      total == 0 ? max_lse : max_lse + std::log(total);

  for (Index first = 0; first < problem.dim; first += kColumnsAtOnce) {
    const Index count = std::min(kColumnsAtOnce, problem.dim - first);
    std::array<Floats, kColumnsAtOnce / kLanes> sums{};
    for (const MergePart& part : problem.parts) {
      const float lse = lse_of(part, row);
      if (lse == -kInfinity) continue;
      const float fraction = std::exp(lse - max_lse) / total;
      const auto* const from = reinterpret_cast<const Element*>(part.out.at(row, first));
      const Index stride = part.out.column_stride / kElementBytes;
      for (Index i = 0; i < count; i += kLanes) {
        sums[i / kLanes] += fraction * baseline::gather(from + i * stride, stride, count - i);
      }
    }
    auto* const to = reinterpret_cast<Element*>(problem.result.out.at(row, first));
    const Index stride = problem.result.out.column_stride / kElementBytes;
    for (Index i = 0; i < count; i += kLanes) {
      baseline::scatter(sums[i / kLanes], to + i * stride, stride, count - i);
    }
  }
}

template <class Element>
void merge_as(const MergeProblem& problem) {
  const Index rows = problem.rows();
  const Index task_rows =
      std::max<Index>(kElementsPerTask / problem.dim / std::ssize(problem.parts), 1);
  const Index threads = std::min<Index>(thread_count(), baseline::divide_up(rows, task_rows));

  std::atomic<Index> next = 0;
  run_on_threads(static_cast<int>(threads), [&] {
    const DefaultFloatingPointMode mode;
    for (Index first = next.fetch_add(task_rows); first < rows; first = next.fetch_add(task_rows)) {
      poll_interrupt();
      for (Index row = first; row < std::min(first + task_rows, rows); ++row) {
        const Index token = row / problem.heads;
        merge_row<Element>(problem,
                           {token / problem.seq, token % problem.seq, row % problem.heads});
      }
    }
  });
}

}  // namespace

void merge(const MergeProblem& problem) {
  baseline::with_element(problem.dtype,
                         [&]<class Element>(Element /*tag*/) { merge_as<Element>(problem); });
}

}  // namespace tileattn::cpu
