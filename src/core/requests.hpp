// The requests of a call on a KV cache, and how the host reads lengths and offsets.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/problem.hpp"

namespace tileattn {

/// A Paging whose shapes have been checked. Its tensors may still hold anything.
struct Requests {
  std::int64_t batch = 0;
  std::int64_t new_tokens = 0;  ///< of each request or, packed, of all
  std::int64_t capacity = 0;    ///< the most keys that a request can hold
  Cache cache = {};
  Strided cu_seqlens = {};
};

inline Requests requests_of(const Problem& problem) {
  return {problem.batch, problem.seq_q, problem.seq_k, problem.cache, problem.cu_seqlens_q};
}

/// An entry of an int32 or int64 tensor in host memory, `further` elements after a sequence's
/// first.
inline std::int64_t read_index(const Strided& tensor, std::int64_t batch,
                               std::int64_t further = 0) {
  const std::int64_t at = batch * tensor.batch_stride + further;
  if (tensor.dtype == DType::int32) return static_cast<const std::int32_t*>(tensor.data)[at];
  return static_cast<const std::int64_t*>(tensor.data)[at];
}

/// The position of a sequence's first query, which is `by_default` unless the problem gives one.
inline std::int64_t q_offset_of(const Problem& problem, std::int64_t batch,
                                std::int64_t by_default) {
  if (!problem.q_offsets) return problem.q_offset.value_or(by_default);
  return std::clamp(read_index(problem.q_offsets, batch), -kLargestOffset, kLargestOffset);
}

/// A packed batch ends where either offsets first fall, as at the unused tail of a fixed buffer.
/// Returns how many sequences come before that. Offsets that are not given never fall.
inline std::int64_t used_sequences(std::int64_t batch, const Strided& offsets,
                                   const Strided& others = {}) {
  const auto falls = [](const Strided& tensor, std::int64_t index) {
    return tensor && read_index(tensor, index + 1) < read_index(tensor, index);
  };
  std::int64_t used = 0;
  while (used < batch && !falls(offsets, used) && !falls(others, used)) ++used;
  return used;
}

/// From `begin` up to `end`, which is never below it.
struct Span {
  std::int64_t begin;
  std::int64_t end;
};

/// The rows of a sequence in a tensor of `size` rows: all of them, unless it is packed. `used` is
/// that of used_sequences().
inline Span token_rows(const Strided& cu_seqlens, std::int64_t batch, std::int64_t used,
                       std::int64_t size) {
  if (!cu_seqlens) return {.begin = 0, .end = size};
  const auto start = [&](std::int64_t index) {
    return std::clamp<std::int64_t>(read_index(cu_seqlens, std::min(index, used)), 0, size);
  };
  return {.begin = start(batch), .end = start(batch + 1)};
}

/// The same for a sequence's keys, which may lie in a cache.
inline Span key_rows(const Problem& problem, std::int64_t batch, std::int64_t used) {
  if (!problem.paged()) return token_rows(problem.cu_seqlens_k, batch, used, problem.seq_k);
  const Cache& cache = problem.cache;
  const auto end = std::clamp<std::int64_t>(read_index(cache.lengths, batch), 0, problem.seq_k);
  return {cache.starts ? std::clamp<std::int64_t>(read_index(cache.starts, batch), 0, end) : 0,
          end};
}

/// Checked rotary tables: row_stride lies between positions, and key_stride between angles.
struct RotaryTables {
  Strided cos = {}, sin = {};  ///< of one dtype
  std::int64_t pairs = 0;      ///< 0 if there is no RoPE
  bool interleaved = false;
  std::int64_t positions = std::numeric_limits<std::int64_t>::max();
};

/// A call of append_kv() or apply_rope() that has been validated.
struct AppendProblem {
  DType dtype = DType::fp32;        ///< of k and v
  DType cache_dtype = DType::fp32;  ///< the same, or e4m3
  Device device;
  Scale k_scale = {}, v_scale = {};  ///< by which new tokens are divided, if only the cache is e4m3

  /// With `slots`, the tokens count as one packed request, and the cache has no lengths or table.
  Requests requests = {};
  Strided slots = {};  ///< one for each token, batch_stride apart
  /// With these there is no cache: a token has the same place in `k_cache` as in `k`.
  Strided positions = {};
  std::int64_t kv_heads = 0;
  std::int64_t dim = 0;
  std::int64_t dim_v = 0;  ///< 0 if there are only keys; v and v_cache then repeat theirs

  Rows<const void> k = {}, v = {};
  Rows<void> k_cache = {}, v_cache = {};

  RotaryTables rotary = {};

  [[nodiscard]] bool empty() const {
    return std::min({requests.batch, requests.new_tokens, kv_heads, requests.capacity}) == 0;
  }
};

}  // namespace tileattn
