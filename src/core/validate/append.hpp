// From views to an AppendProblem. Each check throws an Error that names the argument.
#pragma once

#include "core/append_problem.hpp"
#include "tileattn/paged.hpp"

namespace tileattn {

struct AppendCall {
  const View& k_cache;
  const View& v_cache;
  const ConstView& k;
  const ConstView& v;
  const Paging& paging;
  const AppendOptions& options;
};

/// Any layout of k and v passes, so that the Python layer can refuse bad input before it copies.
AppendProblem check_append(const AppendCall& call);

}  // namespace tileattn
