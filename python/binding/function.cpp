#include "function.hpp"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <charconv>
#include <span>

#include "call.hpp"
#include "core/describe.hpp"
#include "core/function/program.hpp"
#include "util/text.hpp"

namespace tileattn::python {
namespace {

using namespace nb::literals;

/// A saved program may hold any text.
[[noreturn]] void refuse_malformed() { refuse("its trace is malformed"); }

/// Removes and returns what precedes the first `separator`.
std::string_view take_until(char separator, std::string_view& text) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), first.size() + 1));
  return first;
}

std::size_t take_place(std::size_t count, std::string_view& instruction) {
  const std::string_view digits = take_until(' ', instruction);
  std::size_t place = count;
  std::from_chars(digits.begin(), digits.end(), place);
  if (place >= count) refuse_malformed();
  return place;
}

/// `word` names an Op, or the dtype of a cast.
Expression applied(std::string_view word, std::span<const Expression> operands) {
  for (int op = 0; op < kOpCount; ++op) {
    if (name_of(static_cast<Op>(op)) == word)
      return Expression::apply(static_cast<Op>(op), operands);
  }
  if (word == "detach" && operands.size() == 1) return operands[0].detach();
  for (const DTypeInfo& info : kDTypes) {
    if (word == info.framework_name && operands.size() == 1) return operands[0].to(info.dtype);
  }
  refuse_malformed();
}

/// ViewReader::read_captured() leaves other floats to be widened.
Expression number_in(const ConstView& scalar) {
  if (scalar.dtype == DType::fp32) return double{*static_cast<const float*>(scalar.data)};
  if (scalar.dtype == DType::boolean) return *static_cast<const std::uint8_t*>(scalar.data) != 0;
  if (scalar.dtype == DType::int32) return *static_cast<const std::int32_t*>(scalar.data);
  return Expression(*static_cast<const std::int64_t*>(scalar.data)).to(DType::int64);
}

/// Returns false, having written nothing, if Python must describe the arrays.
bool classify(const Exchange* exchange, nb::handle mask_mod, nb::handle keep, nb::handle full,
              std::int64_t seq_q, std::int64_t seq_k, std::int64_t q_offset,
              std::uintptr_t stream) {
  ViewReader reader(exchange);
  const View keep_view = reader.read(keep);
  const View full_view = reader.read(full);
  const Trace trace("mask_mod", mask_mod, reader, keep_view.device);
  if (!reader.is_described()) return false;
  const Function function = trace.function();
  const nb::gil_scoped_release unlocked;
  classify_blocks(function, keep_view, full_view, {seq_q, seq_k, q_offset, to_pointer(stream)});
  return true;
}

}  // namespace

Trace::Trace(Argument name, nb::handle trace, ViewReader& reader, Device device)
    : name_(name),
      device_(device),
      code_(nb::cast<std::string_view>(trace[0])),
      reals_(nb::cast<std::vector<double>>(trace[2])) {
  if (!nb::try_cast(trace[1], integers_))
    refuse(name, " uses an integer beyond ±2^63, but it must fit in 64 bits");
  for (const nb::handle array : trace[3]) arrays_.push_back(reader.read_captured(array));
}

BlockMask Trace::block_mask() const {
  if (arrays_.size() < 2 || integers_.size() < 2) refuse(name_, " lacks its blocks");
  const auto tables = std::span(arrays_).last<2>();
  const auto sizes = std::span(integers_).last<2>();
  return {tables[0], tables[1], {sizes[0], sizes[1]}, code_.empty() ? Function() : function()};
}

std::vector<std::size_t> Trace::places_of_arrays() const {
  // A tensor and its detach() have equal views, so each array gets an address that tells its place.
  std::vector<ConstView> marked = arrays_;
  for (std::size_t place = 0; place < marked.size(); ++place) marked[place].data = &arrays_[place];
  const Function function = built(marked);
  std::vector<std::size_t> places;
  for (const ConstView& array : function.arrays())
    places.push_back(static_cast<const ConstView*>(array.data) - arrays_.data());
  return places;
}

Function Trace::built(const std::vector<ConstView>& arrays) const {
  try {
    return Function(result_of(arrays));
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::type) refuse_type(name_, ": ", error.what());
    refuse(name_, ": ", error.what());
  }
}

Expression Trace::result_of(const std::vector<ConstView>& arrays) const {
  const std::vector<Captured> captured(arrays.begin(), arrays.end());
  std::vector<Expression> values;
  std::vector<Expression> operands;
  for (std::string_view code = code_; !code.empty();) {
    std::string_view instruction = take_until(';', code);
    const std::string_view word = take_until(' ', instruction);
    const auto take = [&](const auto& list) { return list[take_place(list.size(), instruction)]; };
    const auto take_operands = [&]() -> std::span<const Expression> {
      operands.clear();
      while (!instruction.empty()) operands.push_back(take(values));
      return operands;
    };
    if (word == "return") return take(values);
    if (word == "integer") {
      values.emplace_back(take(integers_));
    } else if (word == "real") {
      values.emplace_back(take(reals_));
    } else if (word == "true" || word == "false") {
      values.emplace_back(word == "true");
    } else if (word == "load") {
      const std::size_t place = take_place(arrays.size(), instruction);
      values.push_back(stands_for_a_number(arrays_[place], device_)
                           ? number_in(arrays_[place])
                           : captured[place].at(take_operands()));
    } else {
      values.push_back(applied(word, take_operands()));
    }
  }
  refuse_malformed();
}

void bind_function(nb::module_& module) {
  module.attr("BLOCK_SIZE") = nb::make_tuple(BlockSize{}.queries, BlockSize{}.keys);
  module.def("classify_blocks", classify, "exchange"_a.none(), "mask_mod"_a, "keep"_a, "full"_a,
             "seq_q"_a, "seq_k"_a, "q_offset"_a, "stream"_a);
}

}  // namespace tileattn::python
