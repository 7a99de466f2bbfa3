// attention_paged, on views that Python describes or straight on torch's tensors.
#include "api/paged.hpp"

#include <cstdint>
#include <optional>

#include "binding.hpp"
#include "call.hpp"
#include "outputs.hpp"
#include "paging.hpp"
#include "scalars.hpp"

namespace tileattn::python {
namespace {

using namespace nb::literals;

/// From the fields of a tileattn._ops.call.Call, whose k and v are the caches, and of a Paging.
struct PagedArguments {
  PagedArguments(const nb::tuple& fields, const nb::tuple& paging_fields, bool batch_invariant,
                 const Exchange* exchange)
      : call(fields, exchange), reader(exchange), paging(reader.read_paging(paging_fields)) {
    call.options().batch_invariant = batch_invariant;
  }

  [[nodiscard]] PagedCall paged_call() const {
    const Inputs inputs = call.inputs();
    return {inputs.q, inputs.k, inputs.v, paging, inputs.options};
  }

  Call call;
  ViewReader reader;
  Paging paging;
};

/// Refuses what no copy could mend, and returns the floats of the workspace.
std::int64_t plan_paged(const nb::tuple& fields, const nb::tuple& paging, bool batch_invariant) {
  const PagedArguments arguments(fields, paging, batch_invariant, nullptr);
  const PagedCall call = arguments.paged_call();
  Problem problem = check_paged_inputs(call);
  if (const std::optional<View>& out = arguments.call.given_out()) {
    check_outputs(problem, call.inputs(), *out);
  }
  return floats_for(checked_paged_workspace_bytes(problem, call.options));
}

void attend_paged_views(const nb::tuple& fields, const nb::tuple& paging, bool batch_invariant,
                        const View& out, const View* lse, const View* workspace,
                        std::uintptr_t stream) {
  PagedArguments arguments(fields, paging, batch_invariant, nullptr);
  AttentionOptions& options = arguments.call.options();
  if (lse != nullptr) options.lse = *lse;
  options.workspace = bytes_of(workspace);
  options.stream = to_pointer(stream);
  const PagedCall call = arguments.paged_call();
  const nb::gil_scoped_release unlocked;
  attention_paged(call.q, call.k_cache, call.v_cache, out, call.paging, options);
}

/// The whole call, outputs included. Returns None, having written nothing, if the caller must take
/// the way through views.
nb::object attend_paged_tensors(const Exchange& exchange, const nb::tuple& fields,
                                const nb::tuple& paging, bool batch_invariant) {
  if (exchange.is_in_a_mode()) return nb::none();
  PagedArguments arguments(fields, paging, batch_invariant, &exchange);
  const Call& given = arguments.call;
  if (!given.is_described() || !arguments.reader.described_all()) return nb::none();
  const PagedCall call = arguments.paged_call();
  Problem problem = check_paged_inputs(call);
  if (!is_addressable(call.q)) return nb::none();

  AttentionOptions& options = arguments.call.options();
  options.stream = exchange.current_stream(problem.device);
  std::optional<Outputs> outputs =
      Outputs::prepare(exchange, given, call.inputs(), options, problem);
  if (!outputs) return nb::none();
  const Workspace workspace(exchange, given, problem.device,
                            checked_paged_workspace_bytes(problem, options));
  problem.workspace = workspace.bytes.data();
  {
    const nb::gil_scoped_release unlocked;
    run_checked_paged(problem, call);
  }
  return outputs->finish(exchange);
}

}  // namespace

void bind_paged(nb::module_& module) {
  module.def("plan_paged", plan_paged);
  module.def("attention_paged", attend_paged_views, "call"_a, "paging"_a, "batch_invariant"_a,
             "out"_a, "lse"_a.none(), "workspace"_a.none(), "stream"_a);
  module.def("attention_paged_of_tensors", attend_paged_tensors);
}

}  // namespace tileattn::python
