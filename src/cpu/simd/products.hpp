// The matrix products of attention, and the layouts of their operands. Nothing else in the kernels
// depends on whether they run on FMA or on AMX. fma_products.hpp describes the interface.
#pragma once

#ifdef TILEATTN_AMX
#include "cpu/simd/amx_products.hpp"
#else
#include "cpu/simd/fma_products.hpp"
#endif
