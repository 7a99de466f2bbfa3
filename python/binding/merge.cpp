#include "tileattn/merge.hpp"

#include <nanobind/stl/vector.h>

#include <cstdint>
#include <vector>

#include "binding.hpp"
#include "outputs.hpp"
#include "scalars.hpp"

namespace tileattn::python {
namespace {

using namespace nb::literals;
using Views = std::vector<View>;

std::vector<ConstView> read_only(const Views& views) { return {views.begin(), views.end()}; }

std::int64_t merge_workspace_floats(const Views& outs, const Views& lses) {
  return floats_for(merge_workspace_bytes(read_only(outs), read_only(lses)));
}

void merge_views(const Views& outs, const Views& lses, const View& out, const View& lse,
                 const View* workspace, std::uintptr_t stream) {
  const MergeOptions options{.stream = to_pointer(stream), .workspace = bytes_of(workspace)};
  const nb::gil_scoped_release unlocked;
  tileattn::merge(read_only(outs), read_only(lses), out, lse, options);
}

}  // namespace

void bind_merge(nb::module_& module) {
  module.def("merge_workspace_floats", merge_workspace_floats, "outs"_a, "lses"_a);
  module.def("merge", merge_views, "outs"_a, "lses"_a, "out"_a, "lse"_a, "workspace"_a.none(),
             "stream"_a);
}

}  // namespace tileattn::python
