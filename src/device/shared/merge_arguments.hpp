#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device {

/// One query of one head.
template <class Index>
struct MergeRow {
  Index batch;
  Index query;
  Index head;
};

/// An output or an LSE. Strides count bytes, and are zero along an axis that it lacks.
template <class Byte>
struct MergeTensor {
  Byte* data;
  i64 batch_stride;
  i64 query_stride;
  i64 head_stride;
  i64 column_stride;

  template <class Index>
  [[nodiscard]] constexpr Byte* at(MergeRow<Index> row, Index column = 0) const {
    return data + (row.batch * batch_stride + row.query * query_stride + row.head * head_stride +
                   column * column_stride);
  }
};

template <class Byte>
struct MergePair {
  MergeTensor<Byte> out;
  MergeTensor<Byte> lse;
};

using MergePart = MergePair<const char>;

/// A vector is what a thread takes of a row at a time: 16 bytes if all tensors allow it, or else
/// one element.
struct MergeArguments {
  static constexpr int kThreads = 256;
  /// A kernel's arguments may take 4 KiB.
  static constexpr int kMostParts = 32;

  int rows;
  int vectors_per_row;
  int rows_per_block;
  Divisor threads_per_row;
  Divisor heads;
  Divisor queries;

  /// When there are more parts than one launch takes, each launch hands its sums on to the next.
  /// Null in the first, and in the last.
  const float* carried_in;
  float* carried_out;

  MergePair<char> result;
  int part_count;
  MergePart parts[kMostParts];
};

}  // namespace tileattn::device
