#include "core/validate/paged.hpp"

#include "util/text.hpp"

namespace tileattn {
namespace {

void refuse_if_given(std::string_view name, bool is_given) {
  if (is_given) refuse(name, " is given, but attention_paged takes none");
}

}  // namespace

Problem check_paged_inputs(const PagedCall& call) {
  const AttentionOptions& options = call.options;
  refuse_if_given("bias", options.bias.has_value());
  refuse_if_given("mask", options.mask.has_value());
  refuse_if_given("key_range", options.key_range.has_value());
  refuse_if_given("saved", !options.saved.empty());
  refuse_if_given("dropout", options.dropout && options.dropout->probability != 0);
  Problem problem = check_inputs(call.inputs());
  require_addressable("k_cache", call.k_cache);
  require_addressable("v_cache", call.v_cache);
  problem.batch_invariant = options.batch_invariant;
  return problem;
}

}  // namespace tileattn
