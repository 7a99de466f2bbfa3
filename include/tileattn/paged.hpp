#pragma once

#include <cstddef>
#include <optional>

#include "tileattn/attention.hpp"
#include "tileattn/view.hpp"

namespace tileattn {

/// Where each request's tokens lie. The tensors are int32 or int64, on the device of the cache, and
/// are read when the call runs. A length beyond the cache, or a needed page that does not exist, is
/// refused on the CPU. On a GPU it makes that request's output NaN.
struct Paging {
  /// (batch): the keys of each request, the new ones included.
  ConstView seqlens_k;

  /// (batch, pages of a request), for caches of (pages, page_size, kv_heads, dim). Only the entries
  /// of keys that a query sees are read. Without it the caches are (batch, capacity, kv_heads,
  /// dim).
  std::optional<ConstView> page_table = std::nullopt;

  /// (batch + 1), if the new tokens are packed and so have no batch axis.
  std::optional<ConstView> cu_seqlens = std::nullopt;

  /// Waits for the stream first, and refuses a wrong entry of these tensors on a GPU too.
  bool check = false;
};

/// attention() of each request's last tokens over its cache. It takes no bias, mask, key_range or
/// dropout. On a GPU the options' `workspace` must have paged_workspace_bytes().
void attention_paged(const ConstView& q, const ConstView& k_cache, const ConstView& v_cache,
                     const View& out, const Paging& paging, const AttentionOptions& options = {});

/// It follows from shapes alone, and is 0 on the CPU.
std::size_t paged_workspace_bytes(const ConstView& q, const ConstView& k_cache,
                                  const ConstView& v_cache, const Paging& paging,
                                  const AttentionOptions& options = {});

/// Turns the first 2 n elements of a key by the angles of its position.
struct Rotary {
  ConstView cos, sin;        ///< (positions, n), in fp32 or the dtype of the cache
  bool interleaved = false;  ///< pairs are neighbours, not n apart
};

struct AppendOptions {
  std::optional<Rotary> rotary = std::nullopt;
  void* stream = nullptr;
};

/// Writes k and v to each request's last positions. A position beyond the rotary tables is
/// refused on the CPU. On a GPU it makes that request's new keys NaN.
void append_kv(const View& k_cache, const View& v_cache, const ConstView& k, const ConstView& v,
               const Paging& paging, const AppendOptions& options = {});

}  // namespace tileattn
