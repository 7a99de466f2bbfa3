// Merges the pieces that the decode kernel left.
//
// Roles     Each warp works alone, on a slice of the columns of one head. A lane has four columns
//           of some of the pieces. The narrower the slice, the more pieces are loaded at once.
#pragma once

#include "device/attention/piece_weights.cuh"
#include "device/attention/request.cuh"
#include "device/ptx/dependency.cuh"
#include "device/shared/decode_arguments.hpp"

namespace tileattn::device {

/// With kHasFixedPieces it goes on from the decode kernel's sums, piece by piece as that does.
template <Element kElement, bool kHasFixedPieces, Variant kVariant>
class CombinePieces {
 public:
  using Arguments = DecodeArguments;
  static constexpr int kThreads = Arguments::kCombiningThreads;
  static constexpr int kCtasPerSm = 4;

  static __forceinline__ void run(const Arguments& arguments) {
    const ForwardProblem& problem = arguments.problem;
    const auto [row, slice] =
        arguments.slices.divide(ptx::block_index() * (kThreads / 32) + warp());
    const auto [tokens, head] = arguments.heads.divide(row);
    const auto [index, first_token] = arguments.combined_tokens.divide(tokens);
    const int lanes = arguments.slice_lanes.value();
    const auto [first_piece, in_slice] = arguments.slice_lanes.divide(static_cast<int>(lane()));
    const int piece_stride = arguments.slice_lanes.divide(32).quotient;
    const int column = 4 * (slice * lanes + in_slice);
    ptx::let_later_kernels_start();
    ptx::wait_for_earlier_kernels();
    if (index >= problem.ragged.samples) return;

    const Range rows = Request<kElement, kVariant>::decoded_rows(problem, index);
#pragma unroll 1
    for (int token = first_token; token < rows.end - rows.begin;
         token += arguments.combined_tokens.value()) {
      const auto [tile, in_unit] = arguments.unit_tokens.divide(token);
      const int ordinal = index * arguments.units_per_request + tile;
      const u64 noted = ptx::load_bits<8>(arguments.pieces + ordinal * sizeof(Pieces));
      const Pieces pieces{static_cast<int>(noted), static_cast<int>(noted >> 32)};
      if (pieces.count == 1) continue;

      Sum sum;
#pragma unroll 1
      for (int piece = first_piece; piece < pieces.count; piece += kAtOnce * piece_stride) {
        sum.add(SomePieces(arguments, arguments.row_in(pieces.first_slot + piece, in_unit, head),
                           pieces.count - piece, piece_stride, min_of(column, problem.dim_v - 4)));
      }
      for (int bit = lanes; bit < 32; bit *= 2) sum.add_lane(bit);
      if (first_piece != 0 || column >= problem.dim_v) continue;
      sum.write(problem.out.at(index, head, rows.begin + token) + 2 * column);
      if (column == 0 && problem.lse.data != nullptr) {
        ptx::store_global(problem.lse.at(index, head, rows.begin + token), sum.weights.lse());
      }
    }
  }

 private:
  static constexpr int kAtOnce = Arguments::kPiecesAtOnce;

  /// Of the `left` pieces from `row` on, every `stride`-th. Past the end the last one is repeated
  /// without weight, because a branch round the loads would part them.
  struct SomePieces {
    __forceinline__ SomePieces(const Arguments& arguments, const char* row, int left, int stride,
                               int column) {
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const u64 pair = ptx::load_bits<8>(row + 4 * arguments.problem.dim_v);
        values[n] = ptx::load_global(row + 4 * column);
        weights[n] = {n * stride < left ? as_float(static_cast<u32>(pair)) : -ptx::infinity(),
                      as_float(static_cast<u32>(pair >> 32))};
        if ((n + 1) * stride < left) row += stride * arguments.slot_bytes;
      }
    }

    PieceWeights weights[kAtOnce];
    Chunk values[kAtOnce];
  };

  /// Four columns of the pieces so far.
  struct Sum {
    __forceinline__ void add(const SomePieces& some) {
      if constexpr (!kHasFixedPieces) {  // one rescaling then serves them all
        PieceWeights highest;
#pragma unroll
        for (const PieceWeights& one : some.weights)
          highest.peak = ptx::max(highest.peak, one.peak);
        blend_in(weights.add(highest), [](int) { return 0.0F; });
      }
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        blend_in(
            kHasFixedPieces ? weights.add(some.weights[n]) : weights.add_lower(some.weights[n]),
            [&](int j) { return as_float(some.values[n].pairs[j]); });
      }
    }

    __forceinline__ void add_lane(int bit) {
      blend_in(
          weights.add({ptx::shuffle_xor(weights.peak, bit), ptx::shuffle_xor(weights.total, bit)}),
          [&](int j) { return ptx::shuffle_xor(values[j], bit); });
    }

    template <class ValueOf>
    __forceinline__ void blend_in(PieceWeights::Blend blend, ValueOf value_of) {
#pragma unroll
      for (int j = 0; j < 4; ++j) values[j] = blend(values[j], value_of(j));
    }

    __forceinline__ void write(char* out) const {
      const float factor = weights.output_factor();
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        ptx::store_global(
            out + 2 * j, as_float(ptx::pack<kElement>(values[j] * factor, values[j + 1] * factor)));
      }
    }

    PieceWeights weights;
    float values[4] = {};
  };
};

}  // namespace tileattn::device
