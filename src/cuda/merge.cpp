#include "cuda/merge.hpp"

#include <algorithm>
#include <cstdint>

#include "core/describe.hpp"
#include "cuda/kernel_source.hpp"
#include "cuda/kernel_table.hpp"
#include "device/shared/element.hpp"
#include "runtime/gpu.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

using device::kChunkBytes;
using device::MergeArguments;

static_assert(sizeof(MergeArguments) <= 4096);

struct MergeKey {
  DType dtype;
  bool is_wide;
  int gpu;

  friend bool operator==(const MergeKey&, const MergeKey&) = default;

  [[nodiscard]] std::size_t hash() const { return gpu; }
};

runtime::KernelSource merge_source(DType dtype, bool is_wide) {
  return instantiate(concat("tileattn_merge_", dtype, is_wide ? "" : "_anylayout"), "merge",
                     concat("Merge<tileattn::DType::", dtype, ", ", std::boolalpha, is_wide, '>'));
}

const runtime::Kernel& merge_kernel(const MergeKey& key) {
  static KernelTable<MergeKey> kernels;
  return kernels.find_or_load(key, [&] {
    return runtime::Kernel(runtime::gpu(key.gpu), merge_source(key.dtype, key.is_wide),
                           MergeArguments::kThreads, 0);
  });
}

/// Whether every row of every output is a run of aligned 16-byte chunks.
bool has_wide_pieces(const MergeProblem& problem) {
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
  const bool is_wide = has_wide_pieces(problem);
  const runtime::Kernel& kernel = merge_kernel({problem.dtype, is_wide, problem.device.index});
  const auto pieces =
      static_cast<int>(is_wide ? problem.dim * size_of(problem.dtype) / kChunkBytes : problem.dim);
  const int threads_per_row = std::min(pieces, MergeArguments::kThreads);

  MergeArguments arguments{};
  arguments.rows = static_cast<int>(problem.rows());
  arguments.vectors_per_row = pieces;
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
    kernel.launch(device::ceil_div(arguments.rows, arguments.rows_per_block), &arguments, stream);
  }
}

std::vector<runtime::KernelSource> merge_sources(std::optional<DType> only) {
  std::vector<runtime::KernelSource> sources;
  for (const DType dtype : {DType::fp16, DType::bf16, DType::fp32}) {
    if (only.value_or(dtype) != dtype) continue;
    for (const bool is_wide : {true, false}) sources.push_back(merge_source(dtype, is_wide));
  }
  return sources;
}

}  // namespace tileattn::cuda
