// The public functions that run forward: each checks its arguments and picks the back end.
#include "api/attention.hpp"

#include <algorithm>
#include <variant>
#include <vector>

#include "core/validate/functions.hpp"
#include "core/validate/paging.hpp"
#include "core/views.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "runtime/memory.hpp"

namespace tileattn {
namespace {

/// Copies of a GPU's tensors, whose entries the host can then check.
class HostCopies {
 public:
  HostCopies(Device device, void* stream) : gpu_(device.index) {
    if (!runtime::wait_for_stream(runtime::gpu(gpu_), stream)) {
      refuse("check is true, but the stream is recording a graph, which cannot be waited for; ",
             "check outside the capture");
    }
  }

  /// Copies all the bytes that the view spans, and points `tensor` into the copy.
  void add(const std::optional<ConstView>& view, Strided& tensor) {
    if (!view || view->empty()) return;
    const ByteRange range = byte_range(*view);
    const std::int64_t begin = range.first - reinterpret_cast<std::intptr_t>(view->data);
    std::vector<std::byte>& bytes = copies_.emplace_back(range.last - range.first + 1);
    runtime::read_back(runtime::gpu(gpu_), static_cast<const std::byte*>(view->data) + begin,
                       bytes);
    tensor.data = bytes.data() - begin;
  }

  template <class... Kinds>
  void add(const std::variant<Kinds...>& option, Strided& tensor) {
    if (const auto* view = std::get_if<ConstView>(&option)) add(*view, tensor);
  }

  void add(const Paging& paging, Cache& cache, Strided& cu_seqlens) {
    add(paging.seqlens_k, cache.lengths);
    add(paging.page_table, cache.table);
    add(paging.key_starts, cache.starts);
    add(paging.cu_seqlens, cu_seqlens);
  }

 private:
  int gpu_;
  std::vector<std::vector<std::byte>> copies_;
};

/// The CPU always checks lengths, pages and scales. A GPU does so on request, because it must wait.
void check_entries_if_possible(const Problem& problem, const Paging* paging,
                               const AttentionOptions& options) {
  const bool is_asked = paging != nullptr && paging->check;
  if (problem.device.kind == Device::Kind::cpu) return check_entries(problem, is_asked);
  if (!is_asked) return;
  Problem on_host = problem;
  HostCopies copies(problem.device, options.stream);
  copies.add(*paging, on_host.cache, on_host.cu_seqlens_q);
  copies.add(options.q_offset, on_host.q_offsets);
  copies.add(options.key_indices, on_host.key_indices);
  copies.add(options.q_scale, on_host.q_scale.tensor);
  copies.add(options.k_scale, on_host.k_scale.tensor);
  copies.add(options.v_scale, on_host.v_scale.tensor);
  check_entries(on_host, /*is_strict=*/true);
}

void check_entries_if_possible(const AppendProblem& problem, const AppendCall& call) {
  const bool is_asked = call.paging != nullptr ? call.paging->check : call.slots->check;
  if (problem.device.kind == Device::Kind::cpu) return check_entries(problem, is_asked);
  if (!is_asked) return;
  AppendProblem on_host = problem;
  HostCopies copies(problem.device, call.options.stream);
  if (call.paging != nullptr) {
    copies.add(*call.paging, on_host.requests.cache, on_host.requests.cu_seqlens);
  } else {
    copies.add(call.slots->indices, on_host.slots);
  }
  copies.add(call.options.k_scale, on_host.k_scale.tensor);
  copies.add(call.options.v_scale, on_host.v_scale.tensor);
  check_entries(on_host, /*is_strict=*/true);
}

void run_checked(const AppendProblem& problem, void* stream) {
  if (problem.empty()) return;
  if (problem.device.kind == Device::Kind::cpu) {
    cpu::append(problem);
  } else {
    cuda::append(problem, stream);
  }
}

void check_and_append(const AppendCall& call) {
  const AppendProblem problem = check_append(call);
  require_addressable("k", call.k);
  require_addressable("v", call.v);
  check_entries_if_possible(problem, call);
  run_checked(problem, call.options.stream);
}

/// With e4m3 queries `out` may have either 16-bit dtype, so the size must do for both.
std::size_t workspace_bytes_for_any_out(Inputs inputs) {
  const AttentionOptions& options = inputs.options;
  inputs.fp8_out = fp8_out_implied_by(options);
  Problem problem = check_inputs(inputs);
  const std::size_t bytes = workspace_bytes(problem, options);
  if (problem.fp8 != device::Fp8::qkv || std::holds_alternative<Config>(options.config)) {
    return bytes;
  }
  problem.dtype = DType::fp16;
  return std::max(bytes, workspace_bytes(problem, options));
}

}  // namespace

std::size_t workspace_bytes(const Problem& problem, const AttentionOptions& options) {
  if (problem.empty() || problem.device.kind == Device::Kind::cpu) return 0;
  return cuda::workspace_bytes(problem, options.config);
}

void run_checked(const Problem& problem, const AttentionOptions& options, const Paging* paging) {
  check_entries_if_possible(problem, paging, options);
  if (problem.empty()) return;
  if (problem.device.kind == Device::Kind::cpu) {
    cpu::attention(problem);
  } else {
    cuda::attention(problem, options.config, options.stream);
  }
}

void check_and_run(Inputs inputs, const View& out) {
  inputs.fp8_out = out.dtype;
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
  return workspace_bytes_for_any_out({q, k, v, options});
}

std::size_t attention_workspace_bytes(const ConstView& q, const ConstView& k, const ConstView& v,
                                      const Packing& packing, const AttentionOptions& options) {
  return workspace_bytes_for_any_out({q, k, v, options, &packing});
}

std::size_t paged_workspace_bytes(const ConstView& q, const ConstView& k_cache,
                                  const ConstView& v_cache, const Paging& paging,
                                  const AttentionOptions& options) {
  return workspace_bytes_for_any_out({q, k_cache, v_cache, options, nullptr, &paging});
}

void append_kv(const View& k_cache, const View& v_cache, const ConstView& k, const ConstView& v,
               const Paging& paging, const AppendOptions& options) {
  check_and_append({k_cache, v_cache, k, v, options, &paging});
}

void append_kv(const View& k_cache, const ConstView& k, const Paging& paging,
               const AppendOptions& options) {
  check_and_append({k_cache, k_cache, k, k, options, &paging, nullptr, /*has_values=*/false});
}

void append_kv_to_slots(const View& k_cache, const ConstView& k, const Slots& slots,
                        const AppendOptions& options) {
  check_and_append({k_cache, k_cache, k, k, options, nullptr, &slots, /*has_values=*/false});
}

void append_kv_to_slots(const View& k_cache, const View& v_cache, const ConstView& k,
                        const ConstView& v, const Slots& slots, const AppendOptions& options) {
  check_and_append({k_cache, v_cache, k, v, options, nullptr, &slots});
}

void apply_rope(const ConstView& x, const View& out, const ConstView& positions,
                const Rotary& rotary, void* stream) {
  const AppendProblem problem = check_rope(x, out, positions, rotary);
  if (!on_gpu(x) && !problem.empty()) check_entries(problem, /*is_strict=*/false);
  run_checked(problem, stream);
}

void classify_blocks(const Function& mask_mod, const View& keep, const View& full,
                     const ClassifyOptions& options) {
  const ClassifyProblem problem = check_classify(mask_mod, keep, full, options);
  if (keep.empty()) return;
  if (problem.device.kind == Device::Kind::cpu) {
    cpu::classify_blocks(problem);
  } else {
    cuda::classify_blocks(problem, options.stream);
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
