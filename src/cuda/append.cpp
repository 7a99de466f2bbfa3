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
constexpr KernelTemplate kQuantisingAppend{"append", "common/append.cuh", "Append<$config, true>",
                                           "quantising_"};

device::AppendTable append_table(const Strided& table, std::int64_t row_stride) {
  const std::int64_t bytes = size_of(table.dtype);
  return {.data = static_cast<const char*>(table.data),
          .row_stride = row_stride * bytes,
          .column_stride = table.key_stride * bytes,
          .is_wide = table.dtype == DType::int64 || table.dtype == DType::fp32};
}

device::AppendScale append_scale(const Scale& scale) {
  Strided by_head = scale.tensor;
  by_head.key_stride = by_head.head_stride;
  return {.table = append_table(by_head, by_head.batch_stride), .number = scale.number};
}

}  // namespace

void append(const AppendProblem& problem, void* stream) {
  const auto& [batch, new_tokens, capacity, cache, cu_seqlens] = problem.requests;
  const RotaryTables& rotary = problem.rotary;
  const std::int64_t chunk_elements = device::kChunkBytes / size_of(problem.cache_dtype);
  const auto chunks_per_head = static_cast<int>((problem.dim + problem.dim_v) / chunk_elements);
  const auto chunks_per_token = static_cast<int>(problem.kv_heads * chunks_per_head);
  const int threads_per_token = std::min(chunks_per_token, AppendArguments::kThreads);
  const int tokens_per_block = AppendArguments::kThreads / threads_per_token;
  const std::int64_t tokens = cu_seqlens ? new_tokens : batch * new_tokens;
  const std::int64_t blocks =
      std::min(device::ceil_div<std::int64_t>(tokens, tokens_per_block), kMostAppendBlocks);

  const AppendArguments arguments{
      .k = in_bytes(problem.k, problem.dtype),
      .v = in_bytes(problem.v, problem.dtype),
      .k_cache = in_bytes(problem.k_cache, problem.cache_dtype),
      .v_cache = in_bytes(problem.v_cache, problem.cache_dtype),
      .lengths = append_table(cache.lengths, cache.lengths.batch_stride),
      .page_table = append_table(cache.table, cache.table.batch_stride),
      .cu_seqlens = append_table(cu_seqlens, cu_seqlens.batch_stride),
      .cos = append_table(rotary.cos, rotary.cos.row_stride),
      .sin = append_table(rotary.sin, rotary.sin.row_stride),
      .slots = append_table(problem.slots, problem.slots.batch_stride),
      .positions = append_table(problem.positions, problem.positions.batch_stride),
      .k_scale = append_scale(problem.k_scale),
      .v_scale = append_scale(problem.v_scale),
      .batch = batch,
      .tokens = tokens,
      .new_tokens = new_tokens,
      .tokens_per_sweep = blocks * tokens_per_block,
      .tokens_per_block = tokens_per_block,
      .threads_per_token = device::Divisor(threads_per_token),
      .chunks_per_token = chunks_per_token,
      .chunks_per_head = device::Divisor(chunks_per_head),
      .chunks_per_key = static_cast<int>(problem.dim / chunk_elements),
      .capacity = capacity,
      .rotary_positions = rotary.positions,
      .pages = static_cast<int>(cache.pages),
      .page_size = device::Divisor(cache.table ? static_cast<int>(cache.page_size) : 1),
      .slots_per_page = cache.page_size,
      .rotary_pairs = static_cast<int>(rotary.pairs),
      .interleaved = rotary.interleaved};
  const runtime::Stream current(problem.device.index, stream);
  // Tokens that are already e4m3 get no RoPE, so a 16-bit kernel can copy their chunks.
  const DType dtype = problem.dtype == DType::e4m3 ? DType::bf16 : problem.dtype;
  append_kernel(dtype, /*quantises=*/problem.cache_dtype != problem.dtype)
      .load(current.gpu())
      .launch(blocks, &arguments, current, {.is_dependent = true});
}

KernelSpec append_kernel(DType dtype, bool quantises) {
  return {.kind = quantises ? &kQuantisingAppend : &kAppend,
          .dtype = dtype,
          .threads = AppendArguments::kThreads};
}

}  // namespace tileattn::cuda
