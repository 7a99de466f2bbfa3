#include "api/paging_entries.hpp"

#include <array>
#include <variant>
#include <vector>

#include "core/validate/entries.hpp"
#include "core/validate/overlap.hpp"
#include "core/validate/views.hpp"
#include "runtime/memory.hpp"
#include "util/text.hpp"

namespace tileattn {
namespace {

/// Copies all the bytes that the view spans, and points `tensor` into the copy.
std::vector<std::byte> move_to_host(const std::optional<ConstView>& view, Strided& tensor) {
  if (!view || view->empty()) return {};
  const ByteRange range = byte_range(*view);
  const std::int64_t begin = range.first - reinterpret_cast<std::intptr_t>(view->data);
  std::vector<std::byte> bytes(range.last - range.first + 1);
  runtime::read_back(runtime::gpu(view->device.index),
                     static_cast<const std::byte*>(view->data) + begin, bytes);
  tensor.data = bytes.data() - begin;
  return bytes;
}

/// Returns the copies, which `cache` and `cu_seqlens` then point into.
auto move_to_host(const Paging& paging, Cache& cache, Strided& cu_seqlens, void* stream) {
  if (!runtime::wait_for_stream(runtime::gpu(paging.seqlens_k.device.index), stream)) {
    refuse("check is true, but the stream is recording a graph, which cannot be waited for; ",
           "check outside the capture");
  }
  return std::array{move_to_host(paging.seqlens_k, cache.lengths),
                    move_to_host(paging.page_table, cache.table),
                    move_to_host(paging.cu_seqlens, cu_seqlens)};
}

}  // namespace

void read_and_check_entries(Problem problem, const Paging& paging,
                            const AttentionOptions& options) {
  if (!on_gpu(paging.seqlens_k)) return check_entries(problem, paging.check);
  const auto copies = move_to_host(paging, problem.cache, problem.cu_seqlens_q, options.stream);
  std::vector<std::byte> offsets;
  if (problem.q_offsets)
    offsets = move_to_host(std::get<ConstView>(options.q_offset), problem.q_offsets);
  check_entries(problem, paging.check);
}

void read_and_check_entries(AppendProblem problem, const Paging& paging, void* stream) {
  if (!on_gpu(paging.seqlens_k)) return check_entries(problem, paging.check);
  const auto copies =
      move_to_host(paging, problem.requests.cache, problem.requests.cu_seqlens, stream);
  check_entries(problem, paging.check);
}

}  // namespace tileattn
