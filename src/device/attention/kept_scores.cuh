// Which of a lane's scores a mask function keeps, as bits. A listed kernel reads them from a
// bitmap, which the same code has made once for all heads.
#pragma once

#include "device/attention/functions.cuh"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

template <class Scores>
class KeptScores {
 public:
  static constexpr int kEntries = Scores::kLaneRows * Scores::kLaneColumns;
  static constexpr int kWords = ceil_div(kEntries, 32);
  static constexpr int kWarpBytes = 32 * kWords * sizeof(u32);

  /// Asks keeps(row, column) of the tile. One at once takes little code and few registers.
  template <int kAtOnce = 1, class Keeps>
  __forceinline__ void evaluate(Keeps keeps) {
    const u32 own = lane_afresh();
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const u32 count = min_of(32, kEntries - 32 * word);
      const u32 at_once = min_of<u32>(kAtOnce, count);
      words_[word] = 0;
#pragma unroll 1
      for (u32 group = 0; group < count / at_once; ++group) {
        u32 bits = 0;
#pragma unroll
        for (u32 bit = 0; bit < at_once; ++bit) {
          const u32 n = 32 * word + group * kAtOnce + bit;
          const bool is_kept = keeps(Scores::row(n / Scores::kLaneColumns, own),
                                     Scores::column(n % Scores::kLaneColumns, own));
          bits |= u32{is_kept} << bit;
        }
        words_[word] |= bits << group * kAtOnce;
      }
    }
  }

  /// Likewise, unless the `verdict` on the whole tile spares that.
  template <int kAtOnce, class Keeps>
  static __forceinline__ KeptScores of(ops::Verdict verdict, Keeps keeps) {
    KeptScores kept;
#pragma unroll
    for (u32& word : kept.words_) word = verdict.low ? ~0U : 0;
    if (!verdict.is_point()) kept.template evaluate<kAtOnce>(keeps);
    return kept;
  }

  /// Each word is f(its own, the other's).
  template <class F>
  [[nodiscard]] __forceinline__ KeptScores joined(const KeptScores& other, F f) const {
    KeptScores result;
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      result.words_[word] = f(words_[word], other.words_[word]);
    return result;
  }
  __forceinline__ KeptScores operator&(const KeptScores& other) const {
    return joined(other, [](u32 a, u32 b) { return a & b; });
  }
  __forceinline__ KeptScores operator|(const KeptScores& other) const {
    return joined(other, [](u32 a, u32 b) { return a | b; });
  }

  /// The bitmap of a block has the parts of kWarps.
  template <int kWarps>
  static __forceinline__ char* part_of(char* bitmaps, u32 slot, int warp) {
    return bitmaps + u64{slot} * (kWarps * kWarpBytes) +
           (warp * kWarpBytes + lane_afresh() * sizeof(u32));
  }

  __forceinline__ void load(const char* part) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) words_[word] = ptx::load_bits<4>(part + 128 * word);
  }

  __forceinline__ void store(char* part) const {
#pragma unroll
    for (int word = 0; word < kWords; ++word) store_word(part + 128 * word, words_[word]);
  }

  /// Whether any of the lane's bits is `value`.
  [[nodiscard]] __forceinline__ bool has(bool value) const {
    u32 found = 0;
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      found |= (value ? words_[word] : ~words_[word]) << (32 - min_of(32, kEntries - 32 * word));
    return found != 0;
  }

  /// Sets the other scores to -inf, whatever they held.
  __forceinline__ void hide_others(Scores& scores) const {
    for_each_entry<Scores>([&](int i, int j) {
      const int n = i * Scores::kLaneColumns + j;
      if ((words_[n / 32] & 1U << n % 32) == 0) scores(i, j) = -ptx::infinity();
    });
  }

 private:
  u32 words_[kWords];
};

/// The mask of a warp's part of a listed block. It starts its loads when it is made, so make it
/// early.
template <class Scores, int kWarps>
class ListedMask {
 public:
  ListedMask() = default;

  /// It does nothing unless the kernel is listed.
  template <Element kElement, Variant kVariant>
  __forceinline__ ListedMask(const ForwardProblem& problem,
                             const SequenceHead<kElement, kVariant>& /*head*/, int code, int warp)
      : code_(code) {
    if constexpr (kVariant.listed) {
      const FunctionArguments& functions = functions_of(problem);
      const BlockLists& lists =
          requires(Scores scores) { scores.held; } ? functions.of_keys : functions.of_queries;
      if (code >= 0) kept_.load(kept_.template part_of<kWarps>(lists.bitmaps, code, warp));
    }
  }

  /// `corner` and `first_key` are those of the warp's first score.
  template <Variant kVariant>
  __forceinline__ void apply_to(Scores& scores, const ForwardProblem& problem,
                                const Sequence& sequence, Indices corner, int first_key) const {
    if (code_ <= BlockCode::kFull) return;
    KeptScores<Scores> kept = kept_;
    if (code_ == BlockCode::kEvaluate) [[unlikely]] {
      corner = corner.afresh();
      kept.evaluate([&](int row, int column) {
        const Indices at = corner.moved(row, column);
        return sequence.seen_by<kVariant>(at.query).holds(first_key + column) &
               MaskModOf<kVariant>::keeps(functions_of(problem).words, at);
      });
    }
    kept.hide_others(scores);
  }

  template <Element kElement, Variant kVariant>
  __forceinline__ void apply_to(Scores& scores, const ForwardProblem& problem,
                                const SequenceHead<kElement, kVariant>& head, int first_query,
                                int first_key) const {
    apply_to<kVariant>(scores, problem, head.sequence(problem),
                       Indices::of(problem, head, first_query, first_key), first_key);
  }

 private:
  int code_;
  KeptScores<Scores> kept_;
};

/// The list of a tile, which may begin before its sequence. It can be part of a message.
class BlockList {
 public:
  BlockList() = default;

  /// Of the sequence's tile `number`, in a kernel whose tiles have `rows` from `first_row` on.
  template <class Head>
  __forceinline__ BlockList(const BlockLists& lists, const Head& head, int first_row, int rows,
                            int number) {
    const int tile = first_tile(head, first_row, rows) + number;
    const auto address =
        reinterpret_cast<u64>(lists.list(lists.grid_of(head.batch, head.head), tile));
    address_[0] = static_cast<u32>(address);
    address_[1] = static_cast<u32>(address >> 32);
  }

  /// Of a sequence, in its grid.
  template <class Head>
  static __forceinline__ int first_tile(const Head& head, int first_row, int rows) {
    return Head::kPacked ? static_cast<u32>(first_row) / rows + head.batch + 1 : 0;
  }

  template <int kRows, class Tile>
  static __forceinline__ BlockList of_queries(const ForwardProblem& problem, const Tile& tile) {
    return {functions_of(problem).of_queries, tile, tile.first_query_row(), kRows,
            static_cast<int>(ceil_div<u32>(tile.first_query, kRows))};
  }

  template <int kRows, class Tile>
  static __forceinline__ BlockList of_keys(const ForwardProblem& problem, const Tile& tile) {
    return {functions_of(problem).of_keys, tile, tile.first_key_row(), kRows,
            static_cast<int>(ceil_div<u32>(tile.first_key, kRows))};
  }

  [[nodiscard]] __forceinline__ int size() const { return (*this)[-1].block; }

  __forceinline__ ListEntry operator[](int place) const {
    const auto* first = reinterpret_cast<const char*>(word_as<u64>(address_));
    const u64 bits = ptx::load_unchanging<8>(first + place * int{sizeof(ListEntry)}, place);
    return {static_cast<int>(bits), static_cast<int>(bits >> 32)};
  }

 private:
  u32 address_[2];
};

}  // namespace tileattn::device
