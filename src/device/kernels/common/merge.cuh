// Merges partial results of attention: each row becomes the mean of the parts' rows, weighted by
// exp(LSE).
//
// Roles     Each thread takes a vector of a row through all the parts. There is no shared memory or
//           barrier.
#pragma once

#include "device/attention/softmax_state.cuh"
#include "device/shared/merge_arguments.hpp"
#include "device/tile/number.cuh"
#include "tileattn/dtype.hpp"

namespace tileattn::device {

/// 16 bytes of a row if `kIsWide`, else one element.
template <DType kDtype, bool kIsWide>
class MergeVector {
 public:
  static constexpr Element kElement = kDtype == DType::fp16 ? Element::fp16 : Element::bf16;
  static constexpr int kElementBytes = kDtype == DType::fp32 ? kFloatBytes : bytes_of(kElement);
  static constexpr int kWidth = kIsWide ? kChunkBytes / kElementBytes : 1;

  __forceinline__ void load(const char* address) {
    if constexpr (kIsWide) {
      bits_ = ptx::load_global(address);
    } else {
      bits_.pairs[0] = ptx::load_bits<kElementBytes>(address);
    }
  }

  __forceinline__ float operator[](int i) const {
    if constexpr (kDtype == DType::fp32) {
      return as_float(bits_.pairs[i]);
    } else {
      return ptx::unpack<kElement>(bits_.pairs[i / 2], i % 2);
    }
  }

  static __forceinline__ void store(char* address, const float (&values)[kWidth]) {
    if constexpr (kIsWide) {
      Chunk chunk;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kDtype == DType::fp32) {
          chunk.pairs[i] = bits_of(values[i]);
        } else {
          chunk.pairs[i] = ptx::pack<kElement>(values[2 * i], values[2 * i + 1]);
        }
      }
      ptx::store_global(address, chunk);
    } else {
      store_number<kElement>(address, values[0], kDtype == DType::fp32);
    }
  }

 private:
  Chunk bits_;
};

/// The merge of the parts so far. A part is a state whose max is its LSE and whose sum is 1.
template <class Vector>
struct MergedVector : SoftmaxState {
  static constexpr int kWidth = Vector::kWidth;
  static constexpr int kNumbers = 2 + kWidth;

  /// A vector whose LSE is -inf is not looked at.
  template <int kCount>
  __forceinline__ void add(const float (&lses)[kCount], const Vector (&vectors)[kCount]) {
    SoftmaxState highest;
#pragma unroll
    for (const float lse : lses) highest.max = ptx::max(highest.max, lse);
    merge(highest, kLog2e);

    const float kept = sum;
    float factors[kCount];
#pragma unroll
    for (int part = 0; part < kCount; ++part)
      factors[part] = merge_lower({lses[part], 1}, kLog2e).of_new;

    // The mean stays normalised, so that it cannot overflow. Adding nothing changes no bit.
    const float inverse = ptx::reciprocal(sum);
#pragma unroll
    for (float& value : mean) value *= kept == sum ? 1 : kept * inverse;
#pragma unroll
    for (int part = 0; part < kCount; ++part) {
      if (lses[part] == -ptx::infinity()) continue;
      const float fraction = factors[part] * inverse;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) mean[i] = ptx::fma(fraction, vectors[part][i], mean[i]);
    }
  }

  /// Calls `visit(number, index)` for each number that one launch hands on to the next.
  template <class Visit>
  __forceinline__ void for_each_number(Visit visit) {
    visit(max, 0);
    visit(sum, 1);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) visit(mean[i], 2 + i);
  }

  float mean[kWidth] = {};
};

template <DType kDtype, bool kIsWide>
struct Merge {
  using Arguments = MergeArguments;
  using Vector = MergeVector<kDtype, kIsWide>;

  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = 4;
  /// All their loads start before any is waited for.
  static constexpr int kPartsAtOnce = 4;

  static __forceinline__ void run(const Arguments& arguments) {
    const auto [row_in_block, first_vector] = arguments.threads_per_row.divide(ptx::thread_index());
    const int index = ptx::block_index() * arguments.rows_per_block + row_in_block;
    if (row_in_block >= arguments.rows_per_block || index >= arguments.rows) return;

    const auto [token, head] = arguments.heads.divide(index);
    const auto [batch, query] = arguments.queries.divide(token);
    // Unsigned, which shortens each product with a 64-bit stride.
    const MergeRow<u32> row{static_cast<u32>(batch), static_cast<u32>(query),
                            static_cast<u32>(head)};
#pragma unroll 1
    for (int vector = first_vector; vector < arguments.vectors_per_row; vector += kThreads) {
      merge_vector(arguments, row, index, vector);
    }
  }

 private:
  static __forceinline__ void merge_vector(const Arguments& arguments, MergeRow<u32> row, int index,
                                           int vector) {
    const u32 column = vector * Vector::kWidth;
    const i64 slot =
        (i64{index} * arguments.vectors_per_row + vector) * MergedVector<Vector>::kNumbers;

    MergedVector<Vector> state;
    if (const float* carried = arguments.carried_in) {
      state.for_each_number([&](float& value, int number) { value = carried[slot + number]; });
    }
#pragma unroll 1
    for (int first = 0; first < arguments.part_count; first += kPartsAtOnce) {
      float lses[kPartsAtOnce];
      Vector vectors[kPartsAtOnce];
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        lses[i] = -ptx::infinity();
        if (first + i >= arguments.part_count) continue;
        const MergePart& part = arguments.parts[first + i];
        lses[i] = as_float(ptx::load_bits<4>(part.lse.at(row)));
        vectors[i].load(part.out.at(row, column));
      }
      state.add(lses, vectors);
    }

    if (float* carried = arguments.carried_out) {
      state.for_each_number([&](float value, int number) {
        ptx::store_global(reinterpret_cast<char*>(carried + slot + number), value);
      });
    } else {
      Vector::store(arguments.result.out.at(row, column), state.mean);
      if (vector == 0)
        ptx::store_global(arguments.result.lse.at(row),
                          SinkFractions::lse_of({state.max, state.sum}, 1));
    }
  }
};

}  // namespace tileattn::device
