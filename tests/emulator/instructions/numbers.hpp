#pragma once

#include <array>

#include "substitute/instructions.hpp"

namespace emulator {

/// Of each 8x8 matrix a lane holds this row, and two columns from this one on.
constexpr int row_of(int lane) { return lane / 4; }
constexpr int column_of(int lane) { return lane % 4 * 2; }

/// The value of each pattern of bits.
const std::array<float, 1 << 16>& values_of(Element element);

}  // namespace emulator
