// The products in fp32, for every dtype. A panel's matrices have rows of `width` vectors.
#pragma once

#include "core/problem.hpp"
#include "cpu/simd/gemm.hpp"
#include "cpu/simd/packed_rows.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/strided.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// A sequence with more rows to a KV head than this is better served by panels.
inline constexpr Index kMaxSingleQueries = kLanes / 2;

/// Sums over keys go in groups of this many, which count from a tile's first key.
inline constexpr int kKeyGroup = 1;
inline constexpr int kInvariantKeyGroup = kMaxChain;

/// Enough rows that fetching a tile of keys costs little, and few enough to stay in the L2 cache.
inline constexpr int kMaxTaskRows = 480;
inline constexpr int kMaxBackwardTaskRows = 192;

/// Whether P is rounded to the inputs' dtype for its product with V.
inline constexpr bool kRoundsProbabilities = false;

/// with_element(), over the values that a problem's `dtype` may have here.
template <class Visit>
void with_input_element(DType dtype, Visit visit) {
  with_element(dtype, visit);
}

/// A tile's keys or values.
using TileRows = PackedRows;

/// P or dS of a tile and a whole task, as (keys, rows).
using KeysByRows = PackedRows;

/// A task's rows of q or d_out, as the right factor of sum_over_rows().
class RowFactor {
 public:
  RowFactor(const PackedRows& source, Index /*max_rows*/) : source_(&source) {}

  /// Call once the source's first `rows` are final.
  void update(Index /*rows*/) {}

  [[nodiscard]] const PackedRows& rows() const { return *source_; }

 private:
  const PackedRows* source_;
};

/// One thread's means to multiply.
class Products {
 public:
  /// Call one of these for each tile, once it is packed.
  void begin_forward(TileRows& /*k*/, TileRows& /*v*/) {}
  void begin_backward(TileRows& /*k*/, TileRows& /*v*/, const RowFactor& /*queries*/,
                      const RowFactor& /*d_outs*/) {}

  /// Makes a panel's matrix of `depth` rows a right factor, in place.
  static void make_factor(Floats* /*matrix*/, Index /*depth*/, Index /*width*/) {}

  /// Replaces one column of a panel's scores with that of P, as a right factor, and adds to the
  /// sum.
  static void exponentiate(OnlineSoftmax& softmax, Floats* scores, Index keys, Index width) {
    Floats tile_sum{};
    for (Index key = 0; key < keys; ++key) {
      Floats& score = scores[key * width];
      score = softmax.probability(score);
      tile_sum += score;
    }
    softmax.add(tile_sum);
  }

  /// Applies dropout to what exponentiate() gave.
  static void drop(Floats* probabilities, const Floats* gains, Index keys, Index width) {
    for (Index i = 0; i < keys * width; ++i) probabilities[i] *= gains[i];
  }

  /// Sᵀ = K Qᵀ, for `count` keys from `first` on. Both directions get the same bits.
  static void score(const TileRows& k, Index first, Index count, const Floats* queries,
                    Floats* scores, Index width) {
    multiply(k, first, count, queries, scores, width);
  }

  /// Oᵀ = rescale · Oᵀ + Vᵀ Pᵀ
  template <int kWidth>
  static void accumulate_output(const TileRows& v, Index first, Index count,
                                const Floats* probabilities, const Array<Floats, kWidth>& rescale,
                                Floats* output) {
    gemm<kWidth>(v.transposed_matrix(first), probabilities, output, kWidth, v.width(), count,
                 [&rescale](Floats old, Index column) { return old * rescale[column]; });
  }

  /// result = rows · factor
  static void multiply(const TileRows& rows, Index first, Index count, const Floats* factor,
                       Floats* result, Index width) {
    gemm_at_width(width, rows.matrix(first), factor, result, width, count, rows.width(),
                  /*adds=*/false);
  }

  /// sums += rowsᵀ · factor
  static void accumulate(const TileRows& rows, Index first, Index count, const Floats* factor,
                         Floats* sums, Index width) {
    gemm_at_width(width, rows.transposed_matrix(first), factor, sums, width, rows.width(), count,
                  /*adds=*/true);
  }

  /// result = by_key · by_row, over the task's `rows`, which start at a panel.
  static void sum_over_rows(const KeysByRows& by_key, Index keys, const RowFactor& by_row,
                            Span rows, PackedRows& result) {
    ScalarMatrix left = by_key.matrix(0);
    left.data += rows.begin;
    const PackedRows& right = by_row.rows();
    // Strips of nearly equal widths, since one of a single vector would run at half speed.
    const Index vectors = divide_up(right.width(), kLanes);
    for (Index first = 0, strips = divide_up(vectors, kBlockVectors); strips > 0; --strips) {
      const Index width = divide_up(vectors - first, strips);
      gemm_at_width(width, left, right.vectors(rows.begin) + first, result.vectors(0) + first,
                    right.pitch(), keys, rows.end - rows.begin, /*adds=*/false);
      first += width;
    }
  }
};

}  // namespace tileattn::cpu::TILEATTN_ISA
