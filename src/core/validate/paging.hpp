// The checks of calls on a KV cache. Each throws an Error that names the argument.
#pragma once

#include <utility>

#include "core/refusal.hpp"
#include "core/requests.hpp"
#include "tileattn/paged.hpp"

namespace tileattn {

/// What messages call a call's new tokens, and their offsets.
struct TokenNames {
  Argument tokens;
  Argument offsets;
};

inline constexpr TokenNames kQueryNames{"q", "cu_seqlens_q"};
inline constexpr TokenNames kNewKeyNames{"k", "cu_seqlens"};

/// The ranks and devices of `tokens` and `k_cache` are already checked.
Requests check_paging(const Paging& paging, const ConstView& tokens, const ConstView& k_cache,
                      TokenNames names);

/// The same for slots, whose tokens count as one request. Also returns the slots themselves.
std::pair<Requests, Strided> check_slots(const Slots& slots, const ConstView& tokens,
                                         const ConstView& k_cache);

/// Refuses a view that is to be written if it overlaps a tensor of the paging.
void check_apart_from_paging(Argument name, const ConstView& view, const Paging& paging,
                             TokenNames names);

struct AppendCall {
  const View& k_cache;
  const View& v_cache;
  const ConstView& k;
  const ConstView& v;
  const AppendOptions& options;
  const Paging* paging = nullptr;  ///< either this or `slots` is given
  const Slots* slots = nullptr;
  bool has_values = true;  ///< otherwise v_cache and v repeat k_cache and k
};

/// Any layout of k and v passes, so that the Python layer can refuse bad input before it copies.
AppendProblem check_append(const AppendCall& call);

/// apply_rope() is an append of keys alone.
AppendProblem check_rope(const ConstView& x, const View& out, const ConstView& positions,
                         const Rotary& rotary);

/// Refuses the first length, page, offset, slot, position or scale that would make a result wrong.
/// They must be in host memory. With `is_strict` it also refuses those that have a meaning but are
/// seldom meant, such as a length below the request's new tokens.
void check_entries(const Problem& problem, bool is_strict);
void check_entries(const AppendProblem& problem, bool is_strict);

}  // namespace tileattn
