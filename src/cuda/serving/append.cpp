#include "cuda/serving/append.hpp"

#include <algorithm>
#include <cstdint>

#include "core/describe.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/kernel_source.hpp"
#include "cuda/kernel_table.hpp"
#include "device/shared/append_arguments.hpp"
#include "device/shared/element.hpp"
#include "runtime/gpu.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

using device::AppendArguments;

/// Enough to fill any GPU many times over. With more tokens, blocks take several turns.
constexpr std::int64_t kMostAppendBlocks = 1 << 16;

struct AppendKey {
  DType dtype;
  int gpu;

  friend bool operator==(const AppendKey&, const AppendKey&) = default;

  [[nodiscard]] std::size_t hash() const { return gpu; }
};

runtime::KernelSource append_source(DType dtype) {
  return instantiate(concat("tileattn_append_", dtype), "append",
                     concat("Append<Element::", dtype, '>'));
}

const runtime::Kernel& append_kernel(const AppendKey& key) {
  static KernelTable<AppendKey> kernels;
  return kernels.find_or_load(key, [&] {
    return runtime::Kernel(runtime::gpu(key.gpu), append_source(key.dtype),
                           AppendArguments::kThreads, 0);
  });
}

device::AppendTable append_table(const Strided& table, std::int64_t row_stride) {
  const std::int64_t bytes = size_of(table.dtype);
  return {.data = static_cast<const char*>(table.data),
          .row_stride = row_stride * bytes,
          .column_stride = table.key_stride * bytes,
          .is_wide = table.dtype == DType::int64 || table.dtype == DType::fp32};
}

}  // namespace

void append(const AppendProblem& problem, void* stream) {
  const auto& [batch, new_tokens, capacity, cache, cu_seqlens] = problem.requests;
  const RotaryTables& rotary = problem.rotary;
  const auto chunks_per_head = static_cast<int>(
      (problem.dim + problem.dim_v) / device::chunk_elements(device::element_of(problem)));
  const auto chunks_per_token = static_cast<int>(problem.kv_heads * chunks_per_head);
  const int threads_per_token = std::min(chunks_per_token, AppendArguments::kThreads);
  const int tokens_per_block = AppendArguments::kThreads / threads_per_token;
  const std::int64_t tokens = cu_seqlens ? new_tokens : batch * new_tokens;
  const std::int64_t blocks =
      std::min(device::ceil_div<std::int64_t>(tokens, tokens_per_block), kMostAppendBlocks);

  const AppendArguments arguments{
      .k = in_bytes<const char>(problem.k),
      .v = in_bytes<const char>(problem.v),
      .k_cache = in_bytes<char>(problem.k_cache),
      .v_cache = in_bytes<char>(problem.v_cache),
      .lengths = append_table(cache.lengths, cache.lengths.batch_stride),
      .page_table = append_table(cache.table, cache.table.batch_stride),
      .cu_seqlens = append_table(cu_seqlens, cu_seqlens.batch_stride),
      .cos = append_table(rotary.cos, rotary.cos.row_stride),
      .sin = append_table(rotary.sin, rotary.sin.row_stride),
      .batch = batch,
      .tokens = tokens,
      .new_tokens = new_tokens,
      .tokens_per_sweep = blocks * tokens_per_block,
      .tokens_per_block = tokens_per_block,
      .threads_per_token = device::Divisor(threads_per_token),
      .chunks_per_token = chunks_per_token,
      .chunks_per_head = device::Divisor(chunks_per_head),
      .chunks_per_key =
          static_cast<int>(problem.dim / device::chunk_elements(device::element_of(problem))),
      .capacity = static_cast<int>(capacity),
      .rotary_positions = rotary.positions,
      .pages = static_cast<int>(cache.pages),
      .page_size = device::Divisor(static_cast<int>(cache.page_size)),
      .rotary_pairs = static_cast<int>(rotary.pairs),
      .interleaved = rotary.interleaved};
  append_kernel({problem.dtype, problem.device.index})
      .launch(static_cast<unsigned>(blocks), &arguments, stream, {.is_dependent = true});
}

std::vector<runtime::KernelSource> append_sources(std::optional<DType> only) {
  std::vector<runtime::KernelSource> sources;
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    if (only.value_or(dtype) == dtype) sources.push_back(append_source(dtype));
  }
  return sources;
}

}  // namespace tileattn::cuda
