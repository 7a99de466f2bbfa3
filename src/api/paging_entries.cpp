#include "api/paging_entries.hpp"

#include <vector>

#include "core/overlap.hpp"
#include "core/text.hpp"
#include "core/view_checks.hpp"
#include "runtime/readback.hpp"

namespace tileattn {
namespace {

/// Copies all the bytes that the view spans, and points `tensor` into the copy.
std::vector<std::byte> move_to_host(const std::optional<ConstView>& view, Strided& tensor) {
  if (!view || view->empty()) return {};
  const ByteRange range = byte_range(*view);
  const std::int64_t begin = range.first - reinterpret_cast<std::intptr_t>(view->data);
  std::vector<std::byte> bytes(range.last - range.first + 1);
  runtime::read_back(runtime::card(view->device.index),
                     static_cast<const std::byte*>(view->data) + begin, bytes);
  tensor.data = bytes.data() - begin;
  return bytes;
}

}  // namespace

void read_and_check_entries(const Paging& paging, Requests requests, TokenNames names, void* stream,
                            std::optional<std::int64_t> rotary_positions) {
  if (!on_gpu(paging.seqlens_k)) return check_entries(requests, names, rotary_positions);
  if (!runtime::wait_for_stream(runtime::card(paging.seqlens_k.device.index), stream)) {
    refuse("check is true, but the stream is recording a graph, which cannot be waited for; ",
           "check outside the capture");
  }
  const auto lengths = move_to_host(paging.seqlens_k, requests.cache.lengths);
  const auto table = move_to_host(paging.page_table, requests.cache.table);
  const auto offsets = move_to_host(paging.cu_seqlens, requests.cu_seqlens);
  check_entries(requests, names, rotary_positions);
}

}  // namespace tileattn
