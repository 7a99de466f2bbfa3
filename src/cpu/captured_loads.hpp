// The loads of mask and score functions, from the arrays that they capture.
#pragma once

#include <cstdint>

#include "core/function/program.hpp"
#include "cpu/operation_kernels.hpp"

namespace tileattn::cpu {

/// The most entries that one call of these functions takes.
inline constexpr int kMostLoaded = 1024;

/// Writes the offsets into `array`, in elements, that `count` sets of a load's indices name.
void locate_entries(const Program& program, const Instruction& load, const ConstView& array,
                    const OperandRegisters& indices, int count, std::int64_t* offsets);

/// Writes the entries at those offsets, in the dtype of a load.
void read_entries(const ConstView& array, const std::int64_t* offsets, int count, void* values);

}  // namespace tileattn::cpu
