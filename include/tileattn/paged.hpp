#pragma once

#include <cstddef>
#include <optional>

#include "tileattn/attention.hpp"
#include "tileattn/view.hpp"

namespace tileattn {

/// Locates each request's tokens in a KV cache. The tensors are int32 or int64, on the cache's
/// device, and are read when the call runs. A length beyond the cache, or a needed page that does
/// not exist, throws on the CPU. On a GPU it makes that request's output NaN.
struct Paging {
  /// (batch): each request's number of keys, including the new ones.
  ConstView seqlens_k;

  /// (batch, pages per request), for caches of (pages, page_size, kv_heads, dim). Only the entries
  /// of visible keys are read. Without it, the caches are (batch, capacity, kv_heads, dim).
  std::optional<ConstView> page_table = std::nullopt;

  /// (batch + 1), if the new tokens are packed and so have no batch axis.
  std::optional<ConstView> cu_seqlens = std::nullopt;

  /// Waits for the stream first, so that an invalid entry throws on a GPU too.
  bool check = false;

  /// (batch), for left padding: attention reads each request's keys from this row on, and counts
  /// positions from there. It is clamped to seqlens_k, which includes the padding. Appending does
  /// not depend on it.
  std::optional<ConstView> key_starts = std::nullopt;
};

/// Paged attention of each request's last tokens over its KV cache. It takes no bias, mask,
/// key_range or dropout. On a GPU the options' `workspace` must have paged_workspace_bytes().
void attention_paged(const ConstView& q, const ConstView& k_cache, const ConstView& v_cache,
                     const View& out, const Paging& paging, const AttentionOptions& options = {});

/// The size depends only on the shapes, and is 0 on the CPU.
std::size_t paged_workspace_bytes(const ConstView& q, const ConstView& k_cache,
                                  const ConstView& v_cache, const Paging& paging,
                                  const AttentionOptions& options = {});

/// RoPE, which rotates the first 2 n elements of each key. apply_rope() does so for q.
struct Rotary {
  ConstView cos, sin;        ///< (positions, n), in fp32 or the dtype of k
  bool interleaved = false;  ///< pairs are neighbours, not n apart
};

/// Writes x, (batch, seq, heads, dim) or (total, heads, dim), to `out` with each token rotated as
/// append_kv() rotates a key. `positions` is int32 or int64, and broadcasts to the axes before the
/// heads. A position outside the tables throws on the CPU, and makes its token NaN on a GPU.
void apply_rope(const ConstView& x, const View& out, const ConstView& positions,
                const Rotary& rotary, void* stream = nullptr);

struct AppendOptions {
  std::optional<Rotary> rotary = std::nullopt;
  void* stream = nullptr;

  /// An e4m3 cache stores tokens of another dtype divided by these, rounded to nearest and
  /// saturated at ±448. RoPE comes first. Tokens that are e4m3 are copied, and take neither.
  Fp8Scale k_scale = {};
  Fp8Scale v_scale = {};
};

/// Writes k and v to each request's last positions. A position beyond the RoPE tables throws on the
/// CPU. On a GPU it makes that request's new keys NaN.
void append_kv(const View& k_cache, const View& v_cache, const ConstView& k, const ConstView& v,
               const Paging& paging, const AppendOptions& options = {});

/// The same for a cache whose values are the first columns of its keys, as in latent attention.
void append_kv(const View& k_cache, const ConstView& k, const Paging& paging,
               const AppendOptions& options = {});

/// Gives each new token its place in a cache directly.
struct Slots {
  /// (tokens) in int32 or int64, on the cache's device. Slot s is row s % page_size of page
  /// s / page_size. A negative slot is skipped. One beyond the cache throws on the CPU, and is
  /// skipped on a GPU.
  ConstView indices;

  /// Waits for the stream first, and throws for a slot that is beyond the cache or given twice.
  bool check = false;
};

/// append_kv() for k and v of (tokens, kv_heads, dim). It takes no RoPE, and no scale for each
/// sequence.
void append_kv_to_slots(const View& k_cache, const View& v_cache, const ConstView& k,
                        const ConstView& v, const Slots& slots, const AppendOptions& options = {});

void append_kv_to_slots(const View& k_cache, const ConstView& k, const Slots& slots,
                        const AppendOptions& options = {});

}  // namespace tileattn
