// The public types as messages spell them.
#pragma once

#include <cstdint>
#include <ostream>
#include <string_view>

#include "tileattn/view.hpp"

namespace tileattn {

constexpr std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::fp16:
      return "fp16";
    case DType::bf16:
      return "bf16";
    case DType::fp32:
      return "fp32";
    case DType::int32:
      return "int32";
    case DType::int64:
      return "int64";
    case DType::boolean:
      return "bool";
  }
  return "an unknown dtype";
}

constexpr std::int64_t size_of(DType dtype) {
  if (dtype == DType::boolean) return 1;
  if (dtype == DType::int64) return 8;
  return dtype == DType::fp16 || dtype == DType::bf16 ? 2 : 4;
}

inline std::ostream& operator<<(std::ostream& text, DType dtype) { return text << name_of(dtype); }

inline std::ostream& operator<<(std::ostream& text, Device device) {
  return device.kind == Device::Kind::cpu ? text << "cpu" : text << "cuda:" << device.index;
}

/// As Python prints a tuple.
inline std::ostream& operator<<(std::ostream& text, const Axes& axes) {
  text << '(';
  for (int axis = 0; axis < axes.rank(); ++axis) text << (axis > 0 ? ", " : "") << axes[axis];
  return text << (axes.rank() == 1 ? ",)" : ")");
}

}  // namespace tileattn
