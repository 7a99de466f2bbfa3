// From the views of attention_paged() to a Problem. Each check throws an Error that names the
// argument.
#pragma once

#include "core/validate/attention.hpp"
#include "tileattn/paged.hpp"

namespace tileattn {

/// The arguments of attention_paged(), less `out`.
struct PagedCall {
  const ConstView& q;
  const ConstView& k_cache;
  const ConstView& v_cache;
  const Paging& paging;
  const AttentionOptions& options;

  [[nodiscard]] Inputs inputs() const { return {q, k_cache, v_cache, options, nullptr, &paging}; }
};

/// Checks all that is only read. Any layout of q passes, but the caches must be usable in place.
Problem check_paged_inputs(const PagedCall& call);

}  // namespace tileattn
