// Building a space of configs as a product of values.
#pragma once

#include <initializer_list>
#include <utility>
#include <vector>

#include "core/describe.hpp"
#include "device/shared/variant.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {

/// A family's default fields for these inputs. Throws if no kernel takes them.
template <class Fields>
Fields base_config(DType dtype, int d_head) {
  const Fields base{.dtype = dtype, .d_head = d_head};
  if (const char* rule = device::broken_input_rule(base)) {
    refuse("there are no configs of dtype ", dtype, " and d_head ", d_head, ": ", rule);
  }
  return base;
}

/// Replaces each candidate by one for each value of a field.
template <class Fields, class Value>
void vary(std::vector<Fields>& candidates, Value Fields::* field,
          std::initializer_list<Value> values) {
  for (Fields candidate : std::exchange(candidates, {})) {
    for (const Value value : values) {
      candidate.*field = value;
      candidates.push_back(candidate);
    }
  }
}

}  // namespace tileattn::cuda
