#include "cpu/merge.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>

#include "cpu/floating_point_mode.hpp"
#include "cpu/settings.hpp"
#include "cpu/thread_pool.hpp"

// Merging is a sliver of the attention that it follows, so one build serves every processor.
#define TILEATTN_ISA baseline
#include "cpu/simd/elements.hpp"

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

/// Up to kLanes of the `left` elements that lie `stride` bytes apart.
template <class Element>
Floats gather(const char* from, Index stride, Index left) {
  if (stride == sizeof(Element))
    return baseline::load(reinterpret_cast<const Element*>(from), left);
  std::array<Element, kLanes> elements{};
  for (Index lane = 0; lane < std::min<Index>(left, kLanes); ++lane) {
    std::memcpy(&elements[lane], from + lane * stride, sizeof(Element));
  }
  return baseline::load(elements.data(), kLanes);
}

template <class Element>
void scatter(Floats values, char* to, Index stride, Index left) {
  if (stride == sizeof(Element))
    return baseline::store(values, reinterpret_cast<Element*>(to), left);
  std::array<Element, kLanes> elements{};
  baseline::store(values, elements.data(), kLanes);
  for (Index lane = 0; lane < std::min<Index>(left, kLanes); ++lane) {
    std::memcpy(to + lane * stride, &elements[lane], sizeof(Element));
  }
}

template <class Element>
void merge_row(const MergeProblem& problem, MergeRow row) {
  float peak = -kInfinity;
  for (const MergePart& part : problem.parts) peak = std::max(peak, lse_of(part, row));
  float total = 0;
  for (const MergePart& part : problem.parts) {
    if (const float lse = lse_of(part, row); lse != -kInfinity) total += std::exp(lse - peak);
  }
  *reinterpret_cast<float*>(problem.result.lse.at(row)) =
      total == 0 ? peak : peak + std::log(total);

  for (Index first = 0; first < problem.dim; first += kColumnsAtOnce) {
    const Index count = std::min(kColumnsAtOnce, problem.dim - first);
    std::array<Floats, kColumnsAtOnce / kLanes> sums{};
    for (const MergePart& part : problem.parts) {
      const float lse = lse_of(part, row);
      if (lse == -kInfinity) continue;
      const float weight = std::exp(lse - peak) / total;
      const char* const from = part.out.at(row, first);
      const Index stride = part.out.column_stride;
      for (Index i = 0; i < count; i += kLanes) {
        sums[i / kLanes] += weight * gather<Element>(from + i * stride, stride, count - i);
      }
    }
    char* const to = problem.result.out.at(row, first);
    const Index stride = problem.result.out.column_stride;
    for (Index i = 0; i < count; i += kLanes) {
      scatter<Element>(sums[i / kLanes], to + i * stride, stride, count - i);
    }
  }
}

auto row_merger_for(DType dtype) {
  if (dtype == DType::fp16) return &merge_row<baseline::Fp16>;
  return dtype == DType::bf16 ? &merge_row<baseline::Bf16> : &merge_row<baseline::Fp32>;
}

}  // namespace

void merge(const MergeProblem& problem) {
  const auto merge_one = row_merger_for(problem.dtype);
  const Index rows = problem.rows();
  const Index task_rows =
      std::max<Index>(kElementsPerTask / problem.dim / std::ssize(problem.parts), 1);
  const Index threads = std::min<Index>(thread_count(), baseline::divide_up(rows, task_rows));

  std::atomic<Index> next = 0;
  run_on_threads(static_cast<int>(threads), [&] {
    const DefaultFloatingPointMode mode;
    for (Index first = next.fetch_add(task_rows); first < rows; first = next.fetch_add(task_rows)) {
      for (Index row = first; row < std::min(first + task_rows, rows); ++row) {
        const Index token = row / problem.heads;
        merge_one(problem, {token / problem.seq, token % problem.seq, row % problem.heads});
      }
    }
  });
}

}  // namespace tileattn::cpu
