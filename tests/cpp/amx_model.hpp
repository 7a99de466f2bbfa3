// Takes the place of the AMX intrinsics. The build puts it ahead of the AMX kernels' sources, so
// that any x86 machine can run them.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace tileattn::cpu::test {

// Each aborts where the instruction would fault. Strides are in bytes.
void load_tile_config(const void* config);
void release_tile_state();
void zero_tile(int tile);
void load_tile(int tile, const void* from, std::int64_t stride);
void store_tile(int tile, void* to, std::int64_t stride);
void add_tile_product(int sums, int left, int right);

}  // namespace tileattn::cpu::test

#ifdef TILEATTN_AMX
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbf16ps

// NOLINTBEGIN(bugprone-reserved-identifier)
#define _tile_loadconfig tileattn::cpu::test::load_tile_config
#define _tile_release tileattn::cpu::test::release_tile_state
#define _tile_zero tileattn::cpu::test::zero_tile
#define _tile_loadd tileattn::cpu::test::load_tile
#define _tile_stream_loadd tileattn::cpu::test::load_tile
#define _tile_stored tileattn::cpu::test::store_tile
#define _tile_dpbf16ps tileattn::cpu::test::add_tile_product
// NOLINTEND(bugprone-reserved-identifier)
#endif
