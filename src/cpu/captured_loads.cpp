#include "cpu/captured_loads.hpp"

#include <algorithm>
#include <array>

#include "cpu/dispatch.hpp"
#include "device/shared/operations.hpp"

namespace tileattn::cpu {
namespace {

template <class Stored, class Value>
void gather_entries(const ConstView& array, const std::int64_t* offsets, int count, void* values) {
  const auto* const entries = static_cast<const Stored*>(array.data);
  for (int i = 0; i < count; ++i) static_cast<Value*>(values)[i] = entries[offsets[i]];
}

}  // namespace

void locate_entries(const Program& program, const Instruction& load, const ConstView& array,
                    const OperandRegisters& indices, int count, std::int64_t* offsets) {
  std::fill_n(offsets, count, 0);
  for (int axis = 0; axis < array.shape.rank(); ++axis) {
    const auto add = [&](const auto* index) {
      const auto size = static_cast<int>(array.shape[axis]);
      const std::int64_t stride = array.strides[axis];
      for (int i = 0; i < count; ++i) offsets[i] += device::ops::entry_of(index[i], size) * stride;
    };
    if (program.code[load.operands[axis]].dtype == DType::int32) {
      add(static_cast<const int*>(indices[axis]));
    } else {
      add(static_cast<const device::i64*>(indices[axis]));
    }
  }
}

void read_entries(const ConstView& array, const std::int64_t* offsets, int count, void* values) {
  switch (array.dtype) {
    case DType::boolean:
      return gather_entries<std::uint8_t, bool>(array, offsets, count, values);
    case DType::int32:
      return gather_entries<int, int>(array, offsets, count, values);
    case DType::int64:
      return gather_entries<std::int64_t, device::i64>(array, offsets, count, values);
    case DType::fp32:
      return gather_entries<float, float>(array, offsets, count, values);
    default:
      std::array<std::uint16_t, kMostLoaded> halves;
      gather_entries<std::uint16_t, std::uint16_t>(array, offsets, count, halves.data());
      instruction_set().widen(halves.data(), count, array.dtype, static_cast<float*>(values));
  }
}

}  // namespace tileattn::cpu
