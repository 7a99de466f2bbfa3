#include "cpu/backend.hpp"

#include "api/paging_entries.hpp"
#include "core/validate/append.hpp"
#include "core/validate/views.hpp"
#include "cuda/append.hpp"
#include "tileattn/paged.hpp"

namespace tileattn {

void append_kv(const View& k_cache, const View& v_cache, const ConstView& k, const ConstView& v,
               const Paging& paging, const AppendOptions& options) {
  const AppendProblem problem = check_append({k_cache, v_cache, k, v, paging, options});
  require_addressable("k", k);
  require_addressable("v", v);
  if (paging.check || !on_gpu(k)) read_and_check_entries(problem, paging, options.stream);
  if (problem.empty()) return;
  if (problem.device.kind == Device::Kind::cpu) {
    cpu::append(problem);
  } else {
    cuda::append(problem, options.stream);
  }
}

}  // namespace tileattn
