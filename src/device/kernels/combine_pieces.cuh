// Merges the pieces that the decode kernel left, in an order that follows from their number alone.
//
// Roles     A block has one head of one request. Its warps take the pieces in turn, a lane four
//           columns in every 128, and then all add up their sums.
// Shared    [ each warp's sums, and the total of its weights ]
#pragma once

#include "device/attention/request.cuh"
#include "device/ptx/dependency.cuh"
#include "device/shared/decode_arguments.hpp"
#include "device/tile/number.cuh"
#include "device/tile/thread.cuh"

namespace tileattn::device {

template <DecodeConfig kConfig, Variant kVariant>
class CombinePieces {
 public:
  using Arguments = DecodeArguments;
  static constexpr int kThreads = Arguments::kCombiningThreads;
  static constexpr int kCtasPerSm = 4;

  static __forceinline__ void run(const Arguments& arguments) {
    ptx::wait_for_earlier_kernels();
    ptx::let_later_kernels_start();
    const ForwardProblem& problem = arguments.problem;
    const int head = ptx::block_index() % arguments.heads;
    const Request<kElement, kVariant> request(problem, ptx::block_index() / arguments.heads);
    for (int token = 0; token < request.tokens(problem); ++token) {
      const int ordinal = request.sample * arguments.units_per_request + token / kConfig.tokens();
      const u64 noted = ptx::load_bits<8>(arguments.pieces + ordinal * sizeof(Pieces));
      const Pieces pieces{static_cast<int>(noted), static_cast<int>(noted >> 32)};
      if (pieces.count == 1) continue;

      const auto row_of = [&](int piece) {
        return arguments.row_in(pieces.first_slot + piece, token % kConfig.tokens(), head);
      };
      const float peak = highest_lse(row_of, pieces.count, problem.dim_v);
      leave_sums(row_of, pieces.count, problem.dim_v, peak);
      ptx::sync_block();
      const int row = request.first_query_row() + token;
      char* const lse =
          problem.lse.data == nullptr ? nullptr : problem.lse.at(request.sample, head, row);
      write(problem.out.at(request.sample, head, row), lse, problem.dim_v, peak);
      ptx::sync_block();
    }
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kPasses = ceil_div(kConfig.d_head, 128);

  static __forceinline__ float lse_in(const char* row, int dim) {
    return as_float(ptx::load_bits<4>(row + 4 * dim));
  }

  /// Finite, so that a piece that saw nothing gets a weight of 0 even if all did.
  template <class RowOf>
  static __forceinline__ float highest_lse(RowOf row_of, int count, int dim) {
    float peak = kLowestFloat;
    for (int piece = static_cast<int>(lane()); piece < count; piece += 32)
      peak = ptx::max(peak, lse_in(row_of(piece), dim));
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) peak = ptx::max(peak, ptx::shuffle_xor(peak, bit));
    return peak;
  }

  template <class RowOf>
  static __forceinline__ void leave_sums(RowOf row_of, int count, int dim, float peak) {
    const int own_warp = ptx::thread_index() / 32;
    float sums[kPasses][4] = {};
    float total = 0;
#pragma unroll 8
    for (int piece = own_warp; piece < count; piece += kWarps) {
      const float weight = ptx::exp2((lse_in(row_of(piece), dim) - peak) * kLog2e);
      total += weight;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const Chunk values =
            column_of(pass) < dim ? ptx::load_global(row_of(piece) + 4 * column_of(pass)) : Chunk{};
#pragma unroll
        for (int n = 0; n < 4; ++n)
          sums[pass][n] = ptx::fma(weight, as_float(values.pairs[n]), sums[pass][n]);
      }
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (column_of(pass) >= dim) continue;
      ptx::store_shared(sum_of(own_warp, column_of(pass)), sums[pass][0], sums[pass][1]);
      ptx::store_shared(sum_of(own_warp, column_of(pass) + 2), sums[pass][2], sums[pass][3]);
    }
    if (lane() == 0) ptx::store_shared(sum_of(own_warp, dim), total, total);
  }

  static __forceinline__ void write(char* out, char* lse, int dim, float peak) {
    const auto add_up = [](int column) {
      float sum = 0;
#pragma unroll
      for (int other = 0; other < kWarps; ++other) sum += load_shared_number(sum_of(other, column));
      return sum;
    };
    const float total = add_up(dim);
    const float factor = total == 0 ? 0 : ptx::reciprocal(total);
    for (int column = ptx::thread_index(); column < dim; column += kThreads) {
      store_number<kElement>(out + 2 * column, add_up(column) * factor, false);
    }
    if (lse != nullptr && ptx::thread_index() == 0)
      ptx::store_global(lse, ptx::fma(ptx::log2(total), 1 / kLog2e, peak));
  }

  static __forceinline__ int column_of(int pass) {
    return 128 * pass + 4 * static_cast<int>(lane());
  }
  static __forceinline__ u32 sum_of(int of_warp, int column) {
    return ptx::shared_memory() + (of_warp * (kConfig.d_head + 4) + column) * sizeof(float);
  }
};

}  // namespace tileattn::device
