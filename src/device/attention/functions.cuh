// What the code of a mask or a score function builds on. That code is generated, and follows the
// kernel's headers.
#pragma once

#include "device/attention/sequence_head.cuh"
#include "device/shared/function_arguments.hpp"
#include "device/shared/intervals.hpp"
#include "tileattn/dtype.hpp"

namespace tileattn::device {

/// Has kHasSlope, kPartials, of(words, score, Indices) and for_each_partial(words, score, Indices,
/// f).
struct ScoreMod;
/// Has keeps(words, Indices), bounds(words, IndexRanges, most entries of a load), kIsShort and
/// by_terms(words, f). That joins f(keeps, bounds) of its terms with & and |.
struct MaskMod;

/// Names that are looked up only once the kernel is instantiated.
template <Variant kVariant>
using ScoreModOf = typename OneOf<kVariant.score_mod, ScoreMod, void>::Type;
template <Variant kVariant>
using MaskModOf = typename OneOf<kVariant.mask_mod, MaskMod, void>::Type;

/// Whether the score function has a derivative other than 1.
template <Variant kVariant>
constexpr bool has_function_slope() {
  if constexpr (kVariant.score_mod) return ScoreModOf<kVariant>::kHasSlope;
  return false;
}

/// `problem` must be the one among the kernel's arguments.
const FunctionArguments& functions_of(const ForwardProblem& problem);

/// A kernel whose arguments are followed by as much of the FunctionArguments as it reads.
template <class Kernel, int kWords>
struct WithFunctions {
  struct Arguments {
    typename Kernel::Arguments own;
    u32 functions[2 * sizeof(BlockLists) / sizeof(u32) + kWords];
  };
  static constexpr int kThreads = Kernel::kThreads;
  static constexpr int kCtasPerSm = Kernel::kCtasPerSm;

  static __forceinline__ void run(const Arguments& arguments) { Kernel::run(arguments.own); }

  static __forceinline__ const FunctionArguments& behind(const ForwardProblem& problem) {
    Arguments blank;  // NVRTC has no offsetof
    const auto distance = reinterpret_cast<const char*>(blank.functions) -
                          reinterpret_cast<const char*>(&blank.own.problem);
    return *reinterpret_cast<const FunctionArguments*>(reinterpret_cast<const char*>(&problem) +
                                                       distance);
  }
};

/// What a function knows of a score.
struct Indices {
  /// The query and the key count as the kernels count them, from the start of a range of keys.
  template <class Head>
  static __forceinline__ Indices of(const ForwardProblem& problem, const Head& sequence, int query,
                                    int key) {
    const int skipped = Head::kHasOwnKeys ? 0 : sequence.first_key_row();
    return {sequence.batch, sequence.head, query + sequence.sequence(problem).offset + skipped,
            query, key + skipped};
  }

  [[nodiscard]] __forceinline__ Indices moved(int rows, int columns) const {
    return {batch, head, position + rows, query + rows, key + columns};
  }

  /// For code that runs rarely, whose terms would otherwise take registers from a main loop.
  [[nodiscard]] __forceinline__ Indices afresh() const {
    return {ptx::afresh(batch), ptx::afresh(head), ptx::afresh(position), ptx::afresh(query),
            ptx::afresh(key)};
  }

  int batch, head, position, query, key;
};

/// Of a load, for a quick look at intervals. The tables of a BlockMask need no more.
inline constexpr int kFewEntries = 8;

struct IndexRanges {
  __forceinline__ IndexRanges(Indices first, Indices last)
      : batch{first.batch, last.batch},
        head{first.head, last.head},
        position{first.position, last.position},
        query{first.query, last.query},
        key{first.key, last.key} {}

  ops::Interval<int> batch, head, position, query, key;
};

/// False if a quick look at intervals shows that the mask function hides all those scores, in so
/// many `heads` from `head` on. It reads up to `most_entries` for each load.
template <Element kElement, Variant kVariant>
__forceinline__ bool may_keep_any(const ForwardProblem& problem,
                                  const SequenceHead<kElement, kVariant>& head, Range queries,
                                  Range keys, int heads = 1, int most_entries = kFewEntries) {
  if constexpr (kVariant.mask_mod) {
    IndexRanges ranges(Indices::of(problem, head, queries.begin, keys.begin),
                       Indices::of(problem, head, queries.end - 1, keys.end - 1));
    ranges.head.high += heads - 1;
    return MaskModOf<kVariant>::bounds(functions_of(problem).words, ranges, most_entries).high;
  }
  return true;
}

struct SlopedScore {
  float score;
  float slope;
};

/// A number among a function's launch arguments.
template <class T>
__forceinline__ T word_as(const u32* words) {
  if constexpr (sizeof(T) == 8) return static_cast<T>(words[0] | u64{words[1]} << 32);
  if constexpr (ops::kIsFloat<T>) return as_float(words[0]);
  return static_cast<T>(words[0]);
}

__forceinline__ const Divisor& divisor_at(const u32* words) {
  return *reinterpret_cast<const Divisor*>(words);
}

/// A captured array: its address, and then the size and the stride in bytes of each axis.
template <DType kDType, class T>
struct CapturedArray {
  template <class... Index>
  [[nodiscard]] __forceinline__ T at(Index... indices) const {
    return read(address_of(data(), words + 2, indices...));
  }

  /// The place of that entry in a contiguous array.
  template <class... Index>
  [[nodiscard]] __forceinline__ u32 place_of(Index... indices) const {
    u32 place = 0;
    [[maybe_unused]] const u32* axis = words;
    ((axis += 2, place = place * axis[0] + ops::entry_of(indices, axis[0])), ...);
    return place;
  }

  /// Of the entries that such indices may name, unless those are more than `most`.
  template <class... Index>
  [[nodiscard]] __forceinline__ ops::Interval<T> bounds(int most,
                                                        ops::Interval<Index>... indices) const {
    Range box[sizeof...(Index) + 1];
    int rank = 0;
    ((box[rank] = ops::entries_of(indices, words[2 + 2 * rank]), ++rank), ...);
    float entries = 1;
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) entries *= box[axis].end - box[axis].begin;
    if (entries == 1) return ops::Interval<T>::of(at(indices.low...));
    return most == 1 || entries > most ? ops::Interval<T>::everything()
                                       : scan<0, sizeof...(Index)>(data(), box);
  }

  const u32* words;
  int after;  ///< a number that is known only once earlier kernels have ended

 private:
  [[nodiscard]] __forceinline__ const char* data() const {
    return reinterpret_cast<const char*>(word_as<u64>(words));
  }

  static __forceinline__ const char* address_of(const char* address, const u32* /*axis*/) {
    return address;
  }
  template <class First, class... Rest>
  static __forceinline__ const char* address_of(const char* address, const u32* axis, First first,
                                                Rest... rest) {
    const i64 offset = i64{ops::entry_of(first, axis[0])} * static_cast<int>(axis[1]);
    return address_of(address + offset, axis + 2, rest...);
  }

  template <int kAxis, int kRank>
  [[nodiscard]] __forceinline__ ops::Interval<T> scan(const char* address, const Range* box) const {
    if constexpr (kAxis == kRank) {
      return ops::Interval<T>::of(read(address));
    } else {
      constexpr int kAtOnce = kAxis + 1 == kRank ? 4 : 1;
      const i64 stride = static_cast<int>(words[3 + 2 * kAxis]);
      ops::Interval<T> all{ops::kHighest<T>, ops::kLowest<T>};
#pragma unroll 1
      for (int first = box[kAxis].begin; first < box[kAxis].end; first += kAtOnce) {
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) {
          const int entry = min_of(first + n, box[kAxis].end - 1);
          all = all.joined(scan<kAxis + 1, kRank>(address + entry * stride, box));
        }
      }
      return all;
    }
  }

  [[nodiscard]] __forceinline__ T read(const char* address) const {
    if constexpr (kDType == DType::fp16 || kDType == DType::bf16) {
      constexpr Element kElement = kDType == DType::fp16 ? Element::fp16 : Element::bf16;
      return ptx::unpack<kElement>(ptx::load_unchanging<2>(address, after), 0);
    } else if constexpr (kDType == DType::fp32) {
      return as_float(ptx::load_unchanging<4>(address, after));
    } else {
      return static_cast<T>(ptx::load_unchanging<sizeof(T)>(address, after));
    }
  }
};

/// For what depends on the score, and so runs for each one. All else is computed as on the CPU,
/// because it may be rounded to an index.
namespace fast {
__forceinline__ float exp(float x) { return ptx::exp2(ptx::multiply(x, kLog2e)); }
__forceinline__ float exp2(float x) { return ptx::exp2(x); }
__forceinline__ float log(float x) { return ptx::multiply(ptx::log2(x), kLn2); }
__forceinline__ float log2(float x) { return ptx::log2(x); }
__forceinline__ float tanh(float x) { return ptx::tanh(x); }
__forceinline__ float sigmoid(float x) { return ptx::reciprocal(1 + exp(-x)); }
__forceinline__ float divide(float a, float b) { return ptx::multiply(a, ptx::reciprocal(b)); }
}  // namespace fast

}  // namespace tileattn::device
