#pragma once

#include "core/problem.hpp"
#include "cpu/simd/elements.hpp"
#include "cpu/simd/gemm.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

inline constexpr Index kPrefetchRows = 8;

template <class Element>
struct RowSource {
  [[nodiscard]] const Element* row(Index index) const { return first + index * stride; }

  /// Interleaved heads put rows too far apart for the hardware's prefetcher.
  [[nodiscard]] const Element* row_to_prefetch(Index index, Index available) const {
    return row(min(index + kPrefetchRows, available - 1));
  }

  const Element* first;
  Index stride;
};

/// Rows copied to fp32. Zeros pad them both ways, so no loop over them has a tail.
class PackedRows {
 public:
  PackedRows(Index max_rows, Index width)
      : width_(width), pitch_(choose_pitch(width)), vectors_(padded(max_rows) * pitch_) {}

  /// Fills `rows` rows from `first` on. The source has `available` rows, for prefetching.
  template <class Element>
  [[gnu::noinline]] void pack(RowSource<Element> source, Index first, Index rows, Index available) {
    const Index rest = width_ % kLanes;
    const Index whole = width_ - rest;
    for (Index row = 0; row < rows; ++row) {
      const Element* from = source.row(row);
      const Element* later = source.row_to_prefetch(row, available);
      Floats* to = vectors(first + row);
      for (Index i = 0; i < whole; i += kLanes) {
        __builtin_prefetch(later + i);
        *to++ = load(from + i, kLanes);
      }
      if (rest != 0) {
        __builtin_prefetch(later + whole);
        *to = load(from + whole, rest);
      }
    }
  }

  void clear(Index first, Index rows) {
    for (Index i = first * pitch_; i < (first + rows) * pitch_; ++i) vectors_[i] = Floats{};
  }

  void pad_after(Index rows) { clear(rows, padded(rows) - rows); }

  /// Fills `width` vectors of each row before `end`, from `first_column` on: `rows` with those of a
  /// panel's matrix, and the others with zeros.
  void store_columns(Index first_column, Index width, Span rows, Index end, const Floats* from) {
    for (Index row = 0; row < end; ++row) {
      Floats* const to = vectors(row) + first_column / kLanes;
      const bool is_given = row >= rows.begin && row < rows.end;
#pragma GCC unroll 4
      for (Index i = 0; i < kBlockVectors; ++i) {
        if (i < width) to[i] = is_given ? *from++ : Floats{};
      }
    }
  }

  [[nodiscard]] Index width() const { return width_; }
  [[nodiscard]] const Floats* vectors(Index row) const { return &vectors_[row * pitch_]; }
  [[nodiscard]] Floats* vectors(Index row) { return &vectors_[row * pitch_]; }
  [[nodiscard]] Floats vector(Index row, Index index) const { return vectors(row)[index]; }
  [[nodiscard]] const float* scalars(Index row) const {
    return reinterpret_cast<const float*>(vectors(row));
  }
  [[nodiscard]] Index pitch() const { return pitch_; }
  [[nodiscard]] Index scalars_per_row() const { return pitch_ * kLanes; }

  /// The rows from `first` on, as a factor of a GEMM.
  [[nodiscard]] ScalarMatrix matrix(Index first) const {
    return {.data = scalars(first), .row_stride = scalars_per_row(), .column_stride = 1};
  }
  [[nodiscard]] ScalarMatrix transposed_matrix(Index first) const {
    return {.data = scalars(first), .row_stride = 1, .column_stride = scalars_per_row()};
  }

 private:
  // Whole vectors from the first row on, and whole blocks of a GEMM from any row on.
  static Index padded(Index rows) { return max(round_up(rows, kLanes), rows + kBlockRows - 1); }

  // An odd number of cache lines, so that walking down a column uses every set of the cache.
  static Index choose_pitch(Index width) {
    constexpr Index kLineFloats = 16;
    return (divide_up(width, kLineFloats) | 1) * (kLineFloats / kLanes);
  }

  Index width_;
  Index pitch_;
  Buffer<Floats> vectors_;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
