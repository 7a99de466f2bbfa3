// Merges the KV splits that the decode kernel left, and spoils a forward kernel's bad requests.
//
// Roles     Each warp works alone, on a slice of the columns of one head. Its time is that of its
//           loads, so it starts as many at once as it can. There is no shared memory or barrier.
#pragma once

#include "device/attention/request.cuh"
#include "device/attention/softmax_state.cuh"
#include "device/shared/decode_arguments.hpp"

namespace tileattn::device {

template <Element kElement, bool kHasFixedSplits, Variant kVariant>
class Combine {
 public:
  using Arguments = DecodeArguments;
  static constexpr int kThreads = Arguments::kCombiningThreads;
  static constexpr int kCtasPerSm = kHasFixedSplits ? 6 : 4;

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
      const SoftmaxState all = kHasFixedSplits ? own.in_order(slice) : own.in_any_order(slice);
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

  /// A lane has four columns of some of the splits. The narrower the slice, the fewer those are.
  [[nodiscard]] __forceinline__ SoftmaxState in_any_order(int slice) const {
    constexpr int kAtOnce = Arguments::kSplitsAtOnce;
    const int lanes = arguments_.slice_lanes.value();
    const auto [first_split, in_slice] = arguments_.slice_lanes.divide(static_cast<int>(lane()));
    const int stride = arguments_.slice_lanes.divide(32).quotient;
    const int column = 4 * (slice * lanes + in_slice);
    SoftmaxState all;
    float sums[4] = {};
    const auto merge_in = [&](SoftmaxState::Rescale rescale, auto value_of) {
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[j] = rescale(sums[j], value_of(j));
    };

#pragma unroll 1
    for (int split = first_split; split < count_; split += kAtOnce * stride) {
      SoftmaxState states[kAtOnce];
      Chunk values[kAtOnce];
      SoftmaxState highest;
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        states[n] = state_of(split + n * stride);
        values[n] =
            ptx::load_global(row_of(split + n * stride) + kFloatBytes * min_of(column, dim_ - 4));
        highest.max = ptx::max(highest.max, states[n].max);
      }
      merge_in(all.merge(highest), [](int) { return 0.0F; });
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        merge_in(all.merge_lower(states[n]), [&](int j) { return as_float(values[n].pairs[j]); });
      }
    }
    for (int bit = lanes; bit < 32; bit *= 2) {
      merge_in(all.merge({ptx::shuffle_xor(all.max, bit), ptx::shuffle_xor(all.sum, bit)}),
               [&](int j) { return ptx::shuffle_xor(sums[j], bit); });
    }

    const float factor = all.output_factor();
    if (first_split != 0 || column >= dim_) return all;
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      store_word(out_ + bytes_of(kElement, column + j),
                 ptx::pack<kElement>(sums[j] * factor, sums[j + 1] * factor));
    }
    return all;
  }

  /// Goes on from the decode kernel's sum, split by split as that does. A lane has one column, and
  /// works out one split's Rescale for all.
  [[nodiscard]] __forceinline__ SoftmaxState in_order(int slice) const {
    static_assert(kMostFixedSplits == 32);
    const int column = 32 * slice + static_cast<int>(lane());
    float values[kMostFixedSplits];
    for_each_eight([&](int split) {
      values[split] =
          as_float(ptx::load_bits<4>(row_of(split) + kFloatBytes * min_of(column, dim_ - 1)));
    });
    const SoftmaxState own = state_of(static_cast<int>(lane()));

    SoftmaxState before;
    SoftmaxState all{ptx::max(kLowestFloat, own.max)};
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      const float other = ptx::shuffle_xor(all.max, bit);
      if ((lane() & bit) != 0) before.max = ptx::max(before.max, other);
      all.max = ptx::max(all.max, other);
    }
    const auto [of_old, of_new] = before.merge(own);

    float sum = 0;
    for_each_eight([&](int split) {
      const auto of_split = [&](float number) {
        return as_float(ptx::broadcast(bits_of(number), split));
      };
      const SoftmaxState::Rescale rescale{of_split(of_old), of_split(of_new)};
      all.sum = rescale(all.sum, of_split(own.sum));
      sum = rescale(sum, values[split]);
    });
    if (column < dim_) {
      store_number<kElement>(out_ + bytes_of(kElement, column), sum * all.output_factor(), false);
    }
    return all;
  }

  template <class F>
  __forceinline__ void for_each_eight(F f) const {
#pragma unroll
    for (int split = 0; split < kMostFixedSplits; ++split) {
      if (split % 8 == 0 && split >= count_) break;
      f(split);
    }
  }

  /// Past the end the last split is repeated with a max of -inf: a branch would part the loads.
  [[nodiscard]] __forceinline__ const char* row_of(int split) const {
    return first_ + static_cast<u32>(min_of(split, count_ - 1)) * arguments_.slot_bytes;
  }
  [[nodiscard]] __forceinline__ SoftmaxState state_of(int split) const {
    const u64 pair = ptx::load_bits<8>(row_of(split) + kFloatBytes * dim_);
    return {split < count_ ? as_float(static_cast<u32>(pair)) : -ptx::infinity(),
            as_float(static_cast<u32>(pair >> 32))};
  }

  const Arguments& arguments_;
  int dim_;
  const char* first_;
  int count_;
  char* out_;
};

}  // namespace tileattn::device
