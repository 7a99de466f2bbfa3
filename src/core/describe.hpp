// The table of dtypes, and the public types as messages spell them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <ostream>
#include <string_view>

#include "tileattn/view.hpp"

namespace tileattn {

struct DTypeInfo {
  DType dtype;
  const char* name;
  const char* framework_name;  ///< in NumPy and torch
  std::int64_t bytes;
  std::uint8_t dlpack_code;  ///< a DLDataTypeCode
};

/// In the order of the enumerators.
inline constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {DType::fp16, "fp16", "float16", 2, 2},
    {DType::bf16, "bf16", "bfloat16", 2, 4},
    {DType::fp32, "fp32", "float32", 4, 2},
    {DType::int32, "int32", "int32", 4, 0},
    {DType::int64, "int64", "int64", 8, 0},
    {DType::boolean, "bool", "bool", 1, 6},
    {DType::e4m3, "e4m3", "float8_e4m3fn", 1, 10},
});

/// A caller can cast any number to a DType, and messages must still name it.
constexpr DTypeInfo info_of(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  return index < kDTypes.size() ? kDTypes[index] : DTypeInfo{dtype, "an unknown dtype", "", 4, 0};
}

constexpr std::string_view name_of(DType dtype) { return info_of(dtype).name; }
constexpr std::int64_t size_of(DType dtype) { return info_of(dtype).bytes; }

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
