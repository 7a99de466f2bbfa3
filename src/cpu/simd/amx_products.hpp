// The products on AMX, for bf16 only, with the interface of fma_products.hpp. As on a GPU, P and dS
// are rounded to bf16 and the sums are fp32.
#pragma once

#include "core/problem.hpp"
#include "cpu/simd/amx_gemm.hpp"
#include "cpu/simd/amx_operands.hpp"
#include "cpu/simd/elements.hpp"
#include "cpu/simd/packed_rows.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

// Even one row takes a panel, which costs less than widening the keys to fp32.
inline constexpr Index kMaxSingleQueries = 0;

inline constexpr int kKeyGroup = kStepDepth;
inline constexpr int kInvariantKeyGroup = kKeyGroup;
inline constexpr int kMaxTaskRows = 1024;
inline constexpr int kMaxBackwardTaskRows = 384;
inline constexpr bool kRoundsProbabilities = true;

template <class Visit>
void with_input_element(DType /*dtype*/, Visit visit) {
  visit(Bf16{});
}

class Products {
 public:
  Products() = default;
  ~Products() { release_tiles(); }
  Products(const Products&) = delete;
  Products& operator=(const Products&) = delete;

  // Each tile configures the registers anew, since a signal handler of Python's may have run.

  static void begin_forward(TileRows& /*k*/, TileRows& v) {
    configure_tiles();
    v.transpose();
    v.separate_tiny();
  }

  void begin_backward(TileRows& k, TileRows& v, const RowFactor& queries, const RowFactor& d_outs) {
    configure_tiles();
    k.transpose();
    // No gradient's terms are much smaller than this.
    const auto smallness = [](float largest) { return largest == 0 ? 1 : min<double>(largest, 1); };
    const double size = smallness(d_outs.largest()) * smallness(v.largest()) *
                        min(smallness(queries.largest()), smallness(k.largest()));
    run_ = size < 0x1p-80 ? multiply_by_fma : multiply_on_tiles;
  }

  /// Row i of a right factor has the pairs of rows 2i and 2i + 1.
  static void make_factor(Floats* matrix, Index depth, Index width) {
    for (Index column = 0; column < width; ++column) {
      pair_rows(matrix + column, depth, width, Floats{}, rounded_pair);
    }
  }

  static void exponentiate(OnlineSoftmax& softmax, Floats* scores, Index keys, Index width) {
    const OnlineSoftmax fixed = softmax;  // a copy cannot alias the scores
    Floats sum{};
    Floats rounded_sum{};
    pair_rows(scores, keys, width, broadcast(-kInfinity), [&](Floats first, Floats second) {
      first = fixed.probability(first);
      second = fixed.probability(second);
      sum += first + second;
      // Rounding may lose a NaN, but the sum has it.
      const Words low = (bit_cast<Words>(first) + kHalfStep) & kHighHalf;
      const Words high = (bit_cast<Words>(second) + kHalfStep) & kHighHalf;
      rounded_sum += bit_cast<Floats>(low) + bit_cast<Floats>(high);
      return low >> 16 | high;
    });
    softmax.add(sum);
    softmax.add_rounded(rounded_sum);
  }

  /// Leaves the gain of the kept probabilities for the end, where it needs no rounding to bf16.
  static void drop(Floats* probabilities, const Floats* gains, Index keys, Index width) {
    for (Index key = 0; key < keys; key += 2) {
      for (Index column = 0; column < width; ++column) {
        const auto keeps = [&](Index i) { return bit_cast<Words>(gains[i * width + column] != 0); };
        Floats& pairs = probabilities[key / 2 * width + column];
        pairs = bit_cast<Floats>(bit_cast<Words>(pairs) & pair_of(keeps(key), keeps(key + 1)));
      }
    }
  }

  static void score(const TileRows& k, Index first, Index count, const Floats* queries,
                    Floats* scores, Index width) {
    multiply_on_tiles(
        panel_gemm(k.matrix(first), count, k.width(), queries, scores, width, /*adds=*/false));
  }

  template <int kWidth>
  static void accumulate_output(const TileRows& v, Index first, Index count,
                                const Floats* probabilities, const Array<Floats, kWidth>& rescale,
                                Floats* output) {
    for (Index column = 0; column < kWidth; ++column) {
      const Floats factor = rescale[column];
      if (sum_of_lanes(factor != 1) == 0) continue;
      for (Index i = 0, rows = v.width(); i < rows; ++i) output[i * kWidth + column] *= factor;
    }
    PairGemm gemm = panel_gemm(v.transposed_matrix(first), v.width(), count, probabilities, output,
                               kWidth, /*adds=*/true);
    multiply_on_tiles(gemm);
    if (!v.has_tiny()) return;
    gemm.a = v.tiny_matrix(first);
    multiply_by_fma(gemm);
  }

  void multiply(const TileRows& rows, Index first, Index count, const Floats* factor,
                Floats* result, Index width) const {
    run_(panel_gemm(rows.matrix(first), count, rows.width(), factor, result, width,
                    /*adds=*/false));
  }

  void accumulate(const TileRows& rows, Index first, Index count, const Floats* factor,
                  Floats* sums, Index width) const {
    run_(panel_gemm(rows.transposed_matrix(first), rows.width(), count, factor, sums, width,
                    /*adds=*/true));
  }

  void sum_over_rows(const KeysByRows& by_key, Index keys, const RowFactor& by_row, Span rows,
                     PackedRows& result) const {
    const Index first_panel = rows.begin / kPanelRows;
    run_({.a = by_key.matrix(first_panel),
          .b = by_row.matrix(first_panel),
          .c = result.vectors(0),
          .pitch = result.pitch(),
          .rows = keys,
          .width = by_row.vectors(),
          .steps = divide_up(rows.end - rows.begin, kPanelRows),
          .adds = false});
  }

 private:
  /// Turns one column of a panel's matrix into pairs, in place, and pads it to whole steps.
  /// `filler` follows an odd last row.
  template <class Pair>
  [[gnu::always_inline]] static void pair_rows(Floats* column, Index depth, Index width,
                                               Floats filler, Pair pair) {
    const Floats* from = column;
    Index i = 0;
    for (; i < depth / 2; ++i, from += 2 * width) {
      column[i * width] = bit_cast<Floats>(pair(from[0], from[width]));
    }
    if (depth % 2 != 0) column[i++ * width] = bit_cast<Floats>(pair(from[0], filler));
    for (; i % kTileRows != 0; ++i) column[i * width] = Floats{};
  }

  static PairGemm panel_gemm(PairMatrix left, Index rows, Index depth, const Floats* factor,
                             Floats* result, Index width, bool adds) {
    return {.a = left,
            .b = {.data = reinterpret_cast<const Words*>(factor),
                  .row_stride = width,
                  .step_stride = kTileRows * width,
                  .column_stride = 1},
            .c = result,
            .pitch = width,
            .rows = rows,
            .width = width,
            .steps = divide_up(depth, kStepDepth),
            .adds = adds};
  }

  /// For the gradients of this tile: FMA if they are so small that AMX might flush their terms.
  void (*run_)(const PairGemm&) = multiply_on_tiles;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
