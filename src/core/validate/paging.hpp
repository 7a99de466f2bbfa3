// The checks that attention_paged() and append_kv() share.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/requests.hpp"
#include "tileattn/paged.hpp"

namespace tileattn {

/// What messages call a call's new tokens, and their offsets.
struct TokenNames {
  std::string_view tokens;
  std::string_view offsets;
};

inline constexpr TokenNames kQueryNames{"q", "cu_seqlens_q"};
inline constexpr TokenNames kNewKeyNames{"k", "cu_seqlens"};

/// The ranks and devices of `tokens` and `k_cache` are already checked.
Requests check_paging(const Paging& paging, const ConstView& tokens, const ConstView& k_cache,
                      TokenNames names);

/// Refuses a view that is to be written if it overlaps a tensor of the paging.
void check_apart_from_paging(std::string_view name, const ConstView& view, const Paging& paging,
                             TokenNames names);

}  // namespace tileattn
