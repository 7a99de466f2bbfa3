#include <algorithm>
#include <cstdint>

#include "core/describe.hpp"
#include "cuda/backend.hpp"
#include "device/shared/element.hpp"

namespace tileattn::cuda {
namespace {

using device::kChunkBytes;
using device::MergeArguments;

static_assert(sizeof(MergeArguments) <= 4096);

constexpr KernelTemplate kVectorisedMerge{"merge", "common/merge.cuh",
                                          "Merge<tileattn::DType::$dtype, true>"};
constexpr KernelTemplate kStridedMerge{"merge", "common/merge.cuh",
                                       "Merge<tileattn::DType::$dtype, false>", "anylayout_"};

/// Whether every row of every output is a run of aligned 16-byte chunks.
bool can_vectorise(const MergeProblem& problem) {
  const std::int64_t element_bytes = size_of(problem.dtype);
  const auto is_in_chunks = [&](const auto& pair) {
    const auto& out = pair.out;
    const std::int64_t offsets = reinterpret_cast<std::intptr_t>(out.data) | out.batch_stride |
                                 out.query_stride | out.head_stride | problem.dim * element_bytes;
    return out.column_stride == element_bytes && offsets % kChunkBytes == 0;
  };
  return is_in_chunks(problem.result) && std::ranges::all_of(problem.parts, is_in_chunks);
}

}  // namespace

void merge(const MergeProblem& problem, void* stream) {
  const bool is_vectorised = can_vectorise(problem);
  const runtime::Stream current(problem.device.index, stream);
  const runtime::Kernel& kernel = merge_kernel(problem.dtype, is_vectorised).load(current.gpu());
  const auto vectors = static_cast<int>(
      is_vectorised ? problem.dim * size_of(problem.dtype) / kChunkBytes : problem.dim);
  const int threads_per_row = std::min(vectors, MergeArguments::kThreads);

  MergeArguments arguments{};
  arguments.rows = static_cast<int>(problem.rows());
  arguments.vectors_per_row = vectors;
  arguments.rows_per_block = MergeArguments::kThreads / threads_per_row;
  arguments.threads_per_row = device::Divisor(threads_per_row);
  arguments.heads = device::Divisor(static_cast<int>(problem.heads));
  arguments.queries = device::Divisor(static_cast<int>(problem.seq));
  arguments.result = problem.result;

  for (std::span rest = problem.parts; !rest.empty();) {
    const std::size_t count = std::min(rest.size(), kMergePartsPerLaunch);
    std::ranges::copy(rest.first(count), arguments.parts);
    rest = rest.subspan(count);
    arguments.part_count = static_cast<int>(count);
    arguments.carried_in = arguments.carried_out;
    arguments.carried_out = rest.empty() ? nullptr : problem.workspace;
    kernel.launch(device::ceil_div(arguments.rows, arguments.rows_per_block), &arguments, current);
  }
}

KernelSpec merge_kernel(DType dtype, bool is_vectorised) {
  return {.kind = is_vectorised ? &kVectorisedMerge : &kStridedMerge,
          .dtype = dtype,
          .threads = MergeArguments::kThreads};
}

}  // namespace tileattn::cuda
