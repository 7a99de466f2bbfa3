// The public functions that run forward: each checks its arguments and picks the back end.
#include "api/attention.hpp"

#include <array>
#include <variant>
#include <vector>

#include "core/validate/paging.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "runtime/memory.hpp"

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

/// The CPU always checks lengths and pages. A GPU does so on request, because it must wait.
void check_paging_entries(const Problem& problem, const Paging& paging,
                          const AttentionOptions& options) {
  if (!on_gpu(paging.seqlens_k)) return check_entries(problem, paging.check);
  if (!paging.check) return;
  Problem on_host = problem;
  const auto copies = move_to_host(paging, on_host.cache, on_host.cu_seqlens_q, options.stream);
  std::vector<std::byte> offsets;
  if (on_host.q_offsets) {
    offsets = move_to_host(std::get<ConstView>(options.q_offset), on_host.q_offsets);
  }
  check_entries(on_host, /*is_strict=*/true);
}

void check_paging_entries(const AppendProblem& problem, const Paging& paging, void* stream) {
  if (!on_gpu(paging.seqlens_k)) return check_entries(problem, paging.check);
  if (!paging.check) return;
  AppendProblem on_host = problem;
  Requests& requests = on_host.requests;
  const auto copies = move_to_host(paging, requests.cache, requests.cu_seqlens, stream);
  check_entries(on_host, /*is_strict=*/true);
}

}  // namespace

std::size_t workspace_bytes(const Problem& problem, const AttentionOptions& options) {
  if (problem.empty() || problem.device.kind == Device::Kind::cpu) return 0;
  return cuda::workspace_bytes(problem, options.config);
}

void run_checked(const Problem& problem, const AttentionOptions& options, const Paging* paging) {
  if (paging != nullptr) check_paging_entries(problem, *paging, options);
  if (problem.empty()) return;
  if (problem.device.kind == Device::Kind::cpu) {
    cpu::attention(problem);
  } else {
    cuda::attention(problem, options.config, options.stream);
  }
}

void check_and_run(const Inputs& inputs, const View& out) {
  Problem problem = check_inputs(inputs);
  check_outputs(problem, inputs, out);
  if (!problem.empty()) {
    require_addressable("q", inputs.q);
    require_addressable("k", inputs.k);
    require_addressable("v", inputs.v);
    require_addressable("out", out);
  }
  check_workspace(problem, inputs, out, workspace_bytes(problem, inputs.options));
  run_checked(problem, inputs.options, inputs.paging);
}

void attention(const ConstView& q, const ConstView& k, const ConstView& v, const View& out,
               const AttentionOptions& options) {
  check_and_run({q, k, v, options}, out);
}

void attention_varlen(const ConstView& q, const ConstView& k, const ConstView& v, const View& out,
                      const Packing& packing, const AttentionOptions& options) {
  check_and_run({q, k, v, options, &packing}, out);
}

void attention_paged(const ConstView& q, const ConstView& k_cache, const ConstView& v_cache,
                     const View& out, const Paging& paging, const AttentionOptions& options) {
  check_and_run({q, k_cache, v_cache, options, nullptr, &paging}, out);
}

std::size_t attention_workspace_bytes(const ConstView& q, const ConstView& k, const ConstView& v,
                                      const AttentionOptions& options) {
  return workspace_bytes(check_inputs({q, k, v, options}), options);
}

std::size_t attention_workspace_bytes(const ConstView& q, const ConstView& k, const ConstView& v,
                                      const Packing& packing, const AttentionOptions& options) {
  return workspace_bytes(check_inputs({q, k, v, options, &packing}), options);
}

std::size_t paged_workspace_bytes(const ConstView& q, const ConstView& k_cache,
                                  const ConstView& v_cache, const Paging& paging,
                                  const AttentionOptions& options) {
  return workspace_bytes(check_inputs({q, k_cache, v_cache, options, nullptr, &paging}), options);
}

void append_kv(const View& k_cache, const View& v_cache, const ConstView& k, const ConstView& v,
               const Paging& paging, const AppendOptions& options) {
  const AppendProblem problem = check_append({k_cache, v_cache, k, v, paging, options});
  require_addressable("k", k);
  require_addressable("v", v);
  check_paging_entries(problem, paging, options.stream);
  if (problem.empty()) return;
  if (problem.device.kind == Device::Kind::cpu) {
    cpu::append(problem);
  } else {
    cuda::append(problem, options.stream);
  }
}

std::size_t merge_workspace_bytes(std::span<const ConstView> outs,
                                  std::span<const ConstView> lses) {
  return check_merge_parts(outs, lses).workspace_bytes();
}

void merge(std::span<const ConstView> outs, std::span<const ConstView> lses, const View& out,
           const View& lse, const MergeOptions& options) {
  const MergeProblem problem = check_merge(outs, lses, out, lse, options.workspace);
  if (problem.rows() == 0) return;
  if (problem.device.kind == Device::Kind::cpu) {
    cpu::merge(problem);
  } else {
    cuda::merge(problem, options.stream);
  }
}

}  // namespace tileattn
