#include <algorithm>
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/common/arguments.hpp"
#include "device/shared/append_arguments.hpp"

namespace tileattn::cuda {
namespace {

using device::AppendArguments;

/// Enough to fill any GPU many times over. With more tokens, blocks loop over them.
constexpr std::int64_t kMostAppendBlocks = 1 << 16;

constexpr KernelTemplate kAppend{"append", "common/append.cuh", "Append<$config>"};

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
      .k = in_bytes(problem.k, problem.dtype),
      .v = in_bytes(problem.v, problem.dtype),
      .k_cache = in_bytes(problem.k_cache, problem.dtype),
      .v_cache = in_bytes(problem.v_cache, problem.dtype),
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
  const runtime::Stream current(problem.device.index, stream);
  append_kernel(problem.dtype)
      .load(current.gpu())
      .launch(blocks, &arguments, current, {.is_dependent = true});
}

KernelSpec append_kernel(DType dtype) {
  return {.kind = &kAppend, .dtype = dtype, .threads = AppendArguments::kThreads};
}

}  // namespace tileattn::cuda
