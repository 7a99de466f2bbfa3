// Merges the pieces that the decode kernel left, and spoils the bad requests of a forward kernel.
//
// Roles     Each warp works alone, on a slice of the columns of one head. Its time is that of its
//           loads, so it starts as many at once as it can.
#pragma once

#include "device/attention/bad_requests.cuh"
#include "device/attention/piece_weights.cuh"
#include "device/attention/request.cuh"
#include "device/ptx/dependency.cuh"
#include "device/shared/decode_arguments.hpp"
#include "device/tile/number.cuh"

namespace tileattn::device {

template <Element kElement, bool kHasFixedPieces, Variant kVariant>
class Combine {
 public:
  using Arguments = DecodeArguments;
  static constexpr int kThreads = Arguments::kCombiningThreads;
  static constexpr int kCtasPerSm = kHasFixedPieces ? 6 : 4;

  static __forceinline__ void run(const Arguments& arguments) {
    const ForwardProblem& problem = arguments.problem;
    const auto [row, slice] =
        arguments.slices.divide(ptx::block_index() * (kThreads / 32) + warp());
    const auto [tokens, head] = arguments.heads.divide(row);
    const auto [index, first_token] = arguments.combined_tokens.divide(tokens);
    ptx::let_later_kernels_start();
    ptx::wait_for_earlier_kernels();
    if (index >= problem.ragged.batch_size) return;

    const int used = used_sequences<kVariant>(problem);
    const Range rows = Request<kElement, kVariant>::decoded_rows(problem, index, used);
    if (kVariant.paged && rows.begin == rows.end) {
      const int slices = arguments.slices.value();
      const int heads = arguments.heads.value();
      return spoil_if_bad<kElement, kVariant>(problem, heads, index, used, head * slices + slice,
                                              heads * slices);
    }
#pragma unroll 1
    for (int token = first_token; token < rows.end - rows.begin;
         token += arguments.combined_tokens.value()) {
      const auto [tile, in_unit] = arguments.unit_tokens.divide(token);
      const int ordinal = index * arguments.units_per_request + tile;
      const u64 noted = ptx::load_bits<8>(arguments.splits + ordinal * sizeof(KvSplits));
      const KvSplits splits{static_cast<int>(noted), static_cast<int>(noted >> 32)};
      if (splits.count == 1) continue;

      const Combine own(arguments, arguments.row_in(splits.first_slot, in_unit, head), splits.count,
                        problem.out.at(index, head, rows.begin + token));
      const PieceWeights all = kHasFixedPieces ? own.in_order(slice) : own.in_any_order(slice);
      if (slice == 0 && lane() == 0 && problem.lse.data != nullptr) {
        ptx::store_global(problem.lse.at(index, head, rows.begin + token), all.lse());
      }
    }
  }

 private:
  __forceinline__ Combine(const Arguments& arguments, const char* first, int count, char* out)
      : arguments_(arguments),
        dim_(arguments.problem.dim_v),
        first_(first),
        count_(count),
        out_(out) {}

  /// A lane has four columns of some of the pieces. The narrower the slice, the fewer those are.
  [[nodiscard]] __forceinline__ PieceWeights in_any_order(int slice) const {
    constexpr int kAtOnce = Arguments::kSplitsAtOnce;
    const int lanes = arguments_.slice_lanes.value();
    const auto [first_piece, in_slice] = arguments_.slice_lanes.divide(static_cast<int>(lane()));
    const int stride = arguments_.slice_lanes.divide(32).quotient;
    const int column = 4 * (slice * lanes + in_slice);
    PieceWeights all;
    float sums[4] = {};
    const auto blend_in = [&](PieceWeights::Blend blend, auto value_of) {
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[j] = blend(sums[j], value_of(j));
    };

#pragma unroll 1
    for (int piece = first_piece; piece < count_; piece += kAtOnce * stride) {
      PieceWeights weights[kAtOnce];
      Chunk values[kAtOnce];
      PieceWeights highest;
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        weights[n] = weights_of(piece + n * stride);
        values[n] = ptx::load_global(row_of(piece + n * stride) + 4 * min_of(column, dim_ - 4));
        highest.peak = ptx::max(highest.peak, weights[n].peak);
      }
      blend_in(all.add(highest), [](int) { return 0.0F; });
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        blend_in(all.add_lower(weights[n]), [&](int j) { return as_float(values[n].pairs[j]); });
      }
    }
    for (int bit = lanes; bit < 32; bit *= 2) {
      blend_in(all.add({ptx::shuffle_xor(all.peak, bit), ptx::shuffle_xor(all.total, bit)}),
               [&](int j) { return ptx::shuffle_xor(sums[j], bit); });
    }

    const float factor = all.output_factor();
    if (first_piece != 0 || column >= dim_) return all;
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      store_word(out_ + 2 * (column + j),
                 ptx::pack<kElement>(sums[j] * factor, sums[j + 1] * factor));
    }
    return all;
  }

  /// Goes on from the decode kernel's sum, piece by piece as that does. A lane has one column, and
  /// works out one piece's Blend for all.
  [[nodiscard]] __forceinline__ PieceWeights in_order(int slice) const {
    static_assert(kMostFixedSplits == 32);
    const int column = 32 * slice + static_cast<int>(lane());
    float values[kMostFixedSplits];
    for_each_eight([&](int piece) {
      values[piece] = as_float(ptx::load_bits<4>(row_of(piece) + 4 * min_of(column, dim_ - 1)));
    });
    const PieceWeights own = weights_of(static_cast<int>(lane()));

    PieceWeights before;
    PieceWeights all{ptx::max(kLowestFloat, own.peak)};
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      const float other = ptx::shuffle_xor(all.peak, bit);
      if ((lane() & bit) != 0) before.peak = ptx::max(before.peak, other);
      all.peak = ptx::max(all.peak, other);
    }
    const auto [of_old, of_new] = before.add(own);

    float sum = 0;
    for_each_eight([&](int piece) {
      const auto of_piece = [&](float number) {
        return as_float(ptx::broadcast(bits_of(number), piece));
      };
      const PieceWeights::Blend blend{of_piece(of_old), of_piece(of_new)};
      all.total = blend(all.total, of_piece(own.total));
      sum = blend(sum, values[piece]);
    });
    if (column < dim_) store_number<kElement>(out_ + 2 * column, sum * all.output_factor(), false);
    return all;
  }

  template <class F>
  __forceinline__ void for_each_eight(F f) const {
#pragma unroll
    for (int piece = 0; piece < kMostFixedSplits; ++piece) {
      if (piece % 8 == 0 && piece >= count_) break;
      f(piece);
    }
  }

  /// Past the end the last piece is repeated without weight: a branch would part the loads.
  [[nodiscard]] __forceinline__ const char* row_of(int piece) const {
    return first_ + static_cast<u32>(min_of(piece, count_ - 1)) * arguments_.slot_bytes;
  }
  [[nodiscard]] __forceinline__ PieceWeights weights_of(int piece) const {
    const u64 pair = ptx::load_bits<8>(row_of(piece) + 4 * dim_);
    return {piece < count_ ? as_float(static_cast<u32>(pair)) : -ptx::infinity(),
            as_float(static_cast<u32>(pair >> 32))};
  }

  const Arguments& arguments_;
  int dim_;
  const char* first_;
  int count_;
  char* out_;
};

}  // namespace tileattn::device
