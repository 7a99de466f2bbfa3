// The operands of the AMX GEMM, as pairs of bf16 numbers. Each tile of them is contiguous.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/problem.hpp"
#include "cpu/simd/amx_gemm.hpp"
#include "cpu/simd/elements.hpp"
#include "cpu/simd/packed_rows.hpp"
#include "cpu/simd/strided.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

static_assert(kPanelRows == kStepDepth, "a panel is one step of a sum over rows");

/// Adding this to fp32 bits rounds their high half to nearest, with ties away from zero.
inline constexpr std::uint32_t kHalfStep = 0x8000;

/// Of the high halves.
inline Words pair_of(Words first, Words second) { return first >> 16 | (second & kHighHalf); }

/// Keeps NaN and subnormal numbers, of which the conversion instruction would flush the latter.
inline Words rounded_pair(Floats first, Floats second) {
  const auto round = [](Floats x) {
    const auto bits = bit_cast<Words>(x);
    return x == x ? bits + kHalfStep : bits;  // NOLINT(misc-redundant-expression)
  };
  return pair_of(round(first), round(second));
}

/// A vector of pairs, number by number.
using Numbers [[gnu::vector_size(4 * kLanes)]] = std::uint16_t;

/// These are ordered like the numbers' absolute values.
inline Numbers magnitudes(Words pairs) { return bit_cast<Numbers>(pairs & 0x7fff7fff); }

/// A left factor, or the vectors of a right one, stored step by step.
class PairBuffer {
 public:
  PairBuffer(Index max_rows, Index max_steps)
      // An odd pitch spreads a row's steps over the cache's sets.
      : pitch_(round_up(max_rows, kStepDepth) + 1), vectors_(pitch_ * max_steps) {}

  [[nodiscard]] Words& at(Index row, Index step) { return vectors_[step * pitch_ + row]; }
  [[nodiscard]] const Words& at(Index row, Index step) const {
    return vectors_[step * pitch_ + row];
  }

  [[nodiscard]] PairMatrix from(Index row, Index step) const {
    return {
        .data = &at(row, step), .row_stride = 1, .step_stride = pitch_, .column_stride = kTileRows};
  }

  /// The largest absolute value in the first rows and steps.
  [[nodiscard]] float largest(Index rows, Index steps) const {
    Numbers most{};
    for (Index step = 0; step < steps; ++step) {
      for (Index row = 0; row < rows; ++row) most = max(magnitudes(at(row, step)), most);
    }
    return max_of_lanes(max(first_of(bit_cast<Words>(most)), second_of(bit_cast<Words>(most))));
  }

 private:
  Index pitch_;
  Buffer<Words> vectors_;
};

/// A tile's keys or values, with the interface of PackedRows. Zeros pad them to whole steps.
class TileRows {
 public:
  TileRows(Index max_rows, Index width)
      : width_(width),
        steps_(divide_up(width, kStepDepth)),
        rows_(max_rows, steps_),
        columns_(width, divide_up(max_rows, kStepDepth)),
        tiny_columns_(width, divide_up(max_rows, kStepDepth)) {}

  void pack(RowSource<Bf16> source, Index first, Index rows, Index available) {
    const Index whole_steps = width_ / kStepDepth;
    const Index rest = width_ % kStepDepth;
    const Index step_stride = rows_.from(0, 0).step_stride;
    for (Index row = 0; row < rows; ++row) {
      const Bf16* from = source.row(row);
      const Bf16* const later = source.row_to_prefetch(row, available);
      Words* to = &rows_.at(first + row, 0);
      for (Index step = 0; step < whole_steps; ++step, from += kStepDepth, to += step_stride) {
        __builtin_prefetch(later + step * kStepDepth);
        std::memcpy(to, from, sizeof(Words));
      }
      __builtin_prefetch(later + width_ - 1);  // a row need not start at a cache line
      if (rest != 0) {
        *to = Words{};
        std::memcpy(to, from, rest * sizeof(Bf16));
      }
    }
  }

  /// Every e4m3 is also a bf16, and so the high half of its fp32.
  void pack(RowSource<E4m3> source, Index first, Index rows, Index available) {
    const Index width = width_;
    const Index step_stride = rows_.from(0, 0).step_stride;
    for (Index row = 0; row < rows; ++row) {
      const E4m3* const from = source.row(row);
      prefetch(source.row_to_prefetch(row, available), 0, width);
      const auto widened = [&](Index i) {
        const Floats numbers = i < width ? load(from + i, width - i) : Floats{};
        return __builtin_convertvector(bit_cast<Words>(numbers) >> 16, HalfWords);
      };
      Words* to = &rows_.at(first + row, 0);
      for (Index i = 0; i < width; i += kStepDepth, to += step_stride) {
        const Array<HalfWords, 2> step{{widened(i), widened(i + kLanes)}};
        std::memcpy(to, &step, sizeof(step));
      }
    }
  }

  void clear(Index first, Index rows) {
    for (Index step = 0; step < steps_; ++step) {
      for (Index row = first; row < first + rows; ++row) rows_.at(row, step) = Words{};
    }
  }

  void pad_after(Index rows) {
    padded_rows_ = round_up(rows, kStepDepth);
    clear(rows, padded_rows_ - rows);
  }

  /// Fills in transposed_matrix().
  void transpose() {
    for (Index group = 0; group < padded_rows_ / kStepDepth; ++group) {
      for (Index step = 0; step < steps_; ++step) {
        const Words* const block = &rows_.at(group * kStepDepth, step);
        Words* const to = &columns_.at(step * kStepDepth, group);
        transpose_half(block, to, [](Words a, Words b) { return pair_of(a << 16, b << 16); });
        transpose_half(block, to + 1, [](Words a, Words b) { return pair_of(a, b); });
      }
    }
    has_tiny_ = false;
  }

  /// Moves the numbers whose products might underflow from transposed_matrix() to tiny_matrix().
  /// It goes number by number, so that no result depends on what else is in the tile.
  void separate_tiny() {
    constexpr std::uint16_t kTiny = (127 - 64) << 7;                       // 2^-64
    const auto ranks = [](Words pairs) { return magnitudes(pairs) - 1; };  // 0 comes last
    const Index groups = padded_rows_ / kStepDepth;

    Numbers least = ~Numbers{};
    for (Index group = 0; group < groups; ++group) {
      for (Index i = 0; i < width_; ++i) least = min(ranks(columns_.at(i, group)), least);
    }
    has_tiny_ = sum_of_lanes(bit_cast<Words>(least < kTiny) & 0x10001) != 0;
    if (!has_tiny_) return;

    for (Index group = 0; group < groups; ++group) {
      for (Index i = 0; i < width_; ++i) {
        Words& pairs = columns_.at(i, group);
        const auto is_tiny = bit_cast<Words>(ranks(pairs) < kTiny);
        tiny_columns_.at(i, group) = pairs & is_tiny;
        pairs &= ~is_tiny;
      }
    }
  }

  [[nodiscard]] Index width() const { return width_; }
  [[nodiscard]] bool has_tiny() const { return has_tiny_; }
  [[nodiscard]] float largest() const { return rows_.largest(padded_rows_, steps_); }

  /// A row's numbers from `index` vectors of fp32 on.
  [[nodiscard]] Floats vector(Index row, Index index) const {
    const auto* const step = reinterpret_cast<const Bf16*>(&rows_.at(row, index / 2));
    return load(step + index % 2 * kLanes, kLanes);
  }

  // The rows from `first` on, which begins a step, as a left factor.
  [[nodiscard]] PairMatrix matrix(Index first) const { return rows_.from(first, 0); }
  [[nodiscard]] PairMatrix transposed_matrix(Index first) const {
    return columns_.from(0, first / kStepDepth);
  }
  [[nodiscard]] PairMatrix tiny_matrix(Index first) const {
    return tiny_columns_.from(0, first / kStepDepth);
  }

 private:
  /// Every other column of a block of 32 by 32 numbers. `pick` pairs those of two rows.
  template <class Pick>
  static void transpose_half(const Words* block, Words* to, Pick pick) {
    Square square;
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i) {
      square[i] = bit_cast<Floats>(pick(block[2 * i], block[2 * i + 1]));
    }
    square = transposed(square);
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i) to[2 * i] = bit_cast<Words>(square[i]);
  }

  Index width_;
  Index steps_;
  Index padded_rows_ = 0;
  PairBuffer rows_;
  PairBuffer columns_;
  PairBuffer tiny_columns_;
  bool has_tiny_ = false;
};

// In a sum over a task's rows, row i of a panel is paired with row 16 + i, which needs no shuffle.

/// P or dS of a tile and a whole task, as a left factor.
class KeysByRows {
 public:
  KeysByRows(Index max_keys, Index max_rows) : pairs_(max_keys, divide_up(max_rows, kPanelRows)) {}

  /// As in PackedRows.
  void store_columns(Index first_column, Index width, Span rows, Index end, const Floats* from) {
    Words* const to = &pairs_.at(0, first_column / kPanelRows);
    for (Index row = 0; row < rows.begin; ++row) to[row] = Words{};
    for (Index row = rows.begin; row < rows.end; ++row, from += width) {
      to[row] = rounded_pair(from[0], width > 1 ? from[1] : Floats{});
    }
    for (Index row = rows.end; row < end; ++row) to[row] = Words{};
  }

  [[nodiscard]] PairMatrix matrix(Index first_panel) const { return pairs_.from(0, first_panel); }

 private:
  PairBuffer pairs_;
};

/// A task's rows of q or d_out, as a right factor.
class RowFactor {
 public:
  RowFactor(const PackedRows& source, Index max_rows)
      : source_(&source),
        vectors_(divide_up(source.width(), kLanes)),
        pairs_(vectors_ * kTileRows, divide_up(max_rows, kPanelRows)) {}

  void update(Index rows) {
    const auto bits = [&](Index row, Index vector) {
      return row < rows ? bit_cast<Words>(source_->vector(row, vector)) : Words{};
    };
    const Index panels = divide_up(rows, kPanelRows);
    for (Index panel = 0; panel < panels; ++panel) {
      for (Index pair = 0; pair < kTileRows; ++pair) {
        const Index row = panel * kPanelRows + pair;
        for (Index i = 0; i < vectors_; ++i) {
          pairs_.at(i * kTileRows + pair, panel) = pair_of(bits(row, i), bits(row + kTileRows, i));
        }
      }
    }
    largest_ = pairs_.largest(vectors_ * kTileRows, panels);
  }

  [[nodiscard]] Index vectors() const { return vectors_; }
  [[nodiscard]] float largest() const { return largest_; }
  [[nodiscard]] PairMatrix matrix(Index first_panel) const { return pairs_.from(0, first_panel); }

 private:
  const PackedRows* source_;
  Index vectors_;
  PairBuffer pairs_;
  float largest_ = 0;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
