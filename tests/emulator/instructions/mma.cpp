// ldmatrix, stmatrix and mma.m16n8k16, with the fragment layouts of the PTX ISA.
#include <array>
#include <cstdint>
#include <cstring>

#include "instructions/numbers.hpp"
#include "machine/async_proxy.hpp"
#include "machine/memory.hpp"
#include "machine/rendezvous.hpp"

namespace emulator {
namespace {

struct MatrixLoad {
  u32* matrices;
  u32 address;
  const char* row;
};

struct Multiplication {
  float* c;
  const u32* a;
  std::array<u32, 2> b;
};

}  // namespace

void load_matrices(u32 (&matrices)[4], u32 row_address, bool transposed, Site site) {
  MatrixLoad mine{matrices, row_address, checked_shared(row_address, 16, site)};
  current_thread().awaits_matrices = true;
  as_warp("ldmatrix", site, mine, [transposed](auto of_lane) {
    std::array<u32, 32> addresses{};
    std::uint16_t elements[4][8][8];
    for (int lane = 0; lane < 32; ++lane) {
      addresses[lane] = of_lane(lane).address;
      std::memcpy(elements[lane / 8][lane % 8], of_lane(lane).row, 16);
    }
    current_thread().block->bank_conflicts += count_conflicts(addresses, 16);

    for (int lane = 0; lane < 32; ++lane) {
      for (int m = 0; m < 4; ++m) {
        const auto at = [&](int row, int column) -> u32 {
          return transposed ? elements[m][column][row] : elements[m][row][column];
        };
        of_lane(lane).matrices[m] =
            at(row_of(lane), column_of(lane)) | at(row_of(lane), column_of(lane) + 1) << 16;
      }
    }
  });
}

void store_matrices(u32 row_address, const u32 (&matrices)[4], Site site) {
  current_thread().awaits_matrices = false;
  struct {
    const u32* matrices;
    u32 address;
    char* row;
  } mine{matrices, row_address, checked_shared(row_address, 16, site)};
  note_plain_store(row_address, 16);
  as_warp("stmatrix", site, mine, [](auto of_lane) {
    std::array<u32, 32> addresses{};
    for (int lane = 0; lane < 32; ++lane) {
      addresses[lane] = of_lane(lane).address;
      for (int m = 0; m < 4; ++m) {
        std::memcpy(of_lane(8 * m + row_of(lane)).row + 2 * column_of(lane),
                    of_lane(lane).matrices + m, 4);
      }
    }
    current_thread().block->bank_conflicts += count_conflicts(addresses, 16);
  });
}

void mma(Element element, float (&c)[4], const u32 (&a)[4], u32 b_first, u32 b_second, Site site) {
  Multiplication mine{c, a, {b_first, b_second}};
  as_warp("mma", site, mine, [&values = values_of(element)](auto of_lane) {
    float left[16][16];
    float right[16][8];
    for (int lane = 0; lane < 32; ++lane) {
      const Multiplication& operands = of_lane(lane);
      for (int half = 0; half < 2; ++half) {
        const int k = column_of(lane) + half;
        const auto value = [&](u32 pair) { return values[pair >> 16 * half & 0xffff]; };
        for (int r = 0; r < 4; ++r) {
          left[row_of(lane) + r % 2 * 8][k + r / 2 * 8] = value(operands.a[r]);
        }
        for (int r = 0; r < 2; ++r) right[k + r * 8][row_of(lane)] = value(operands.b[r]);
      }
    }

    float product[16][8] = {};
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 1  // unrolled, it would not be vectorised
        for (int column = 0; column < 8; ++column) {
          product[row][column] += left[row][k] * right[k][column];
        }
      }
    }

    for (int lane = 0; lane < 32; ++lane) {
      for (int r = 0; r < 4; ++r) {
        of_lane(lane).c[r] += product[row_of(lane) + r / 2 * 8][column_of(lane) + r % 2];
      }
    }
  });
}

}  // namespace emulator
