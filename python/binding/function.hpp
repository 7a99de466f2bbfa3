// Mask and score functions, from what Python traced: a tileattn._functions.tape.Trace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "binding.hpp"
#include "core/refusal.hpp"
#include "tileattn/function.hpp"

namespace tileattn::python {

class ViewReader;

class Trace {
 public:
  /// `name` is that of the argument, and `device` is where the function will run. The rest may be
  /// used only if the reader is still described, and while `trace` lives.
  Trace(Argument name, nb::handle trace, ViewReader& reader, Device device);

  [[nodiscard]] Function function() const { return built(arrays_); }

  /// The last two arrays are `keep` and `full`, and the last two integers are the size of a block.
  [[nodiscard]] BlockMask block_mask() const;

  /// For each of function().arrays(), its place among the trace's arrays.
  [[nodiscard]] std::vector<std::size_t> places_of_arrays() const;

 private:
  [[nodiscard]] Function built(const std::vector<ConstView>& arrays) const;
  [[nodiscard]] Expression result_of(const std::vector<ConstView>& arrays) const;

  Argument name_;
  Device device_;
  std::string_view code_;
  std::vector<std::int64_t> integers_;
  std::vector<double> reals_;
  std::vector<ConstView> arrays_;
};

}  // namespace tileattn::python
