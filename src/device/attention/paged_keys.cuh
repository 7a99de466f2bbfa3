// Finding a sequence's keys and values in a cache.
#pragma once

#include "device/attention/sequence_head.cuh"
#include "device/attention/visible_keys.cuh"
#include "device/tile/copy.cuh"

namespace tileattn::device {

struct PlaceInCache {
  static constexpr int kNotNeeded = -1;
  static constexpr int kMissing = -2;  ///< the table names a page that does not exist

  int page;  ///< if it is negative, zeros must stand in
  int row;
};

/// An entry of a page table on its way from memory. Nothing waits for it until page() is called.
class PageEntry {
 public:
  explicit __forceinline__ PageEntry(int page = 0) : low_(page) {}

  template <bool kPeeks = false>
  static __forceinline__ PageEntry read(const PageTable& table, int batch, int column) {
    const auto word = [](const char* address) {
      return kPeeks ? ptx::peek_bits<4>(address) : ptx::load_bits<4>(address);
    };
    const char* address = table.data + batch * table.batch_stride + column * table.entry_stride;
    PageEntry entry(word(address));
    if (table.is_64_bit) entry.high_ = word(address + sizeof(u32));
    return entry;
  }

  [[nodiscard]] __forceinline__ int page(const PageTable& table) const {
    const bool exists =
        ptx::afresh(static_cast<int>(high_)) == 0 && low_ < static_cast<u32>(table.pages);
    return exists ? static_cast<int>(low_) : PlaceInCache::kMissing;
  }

 private:
  u32 low_;
  u32 high_ = 0;
};

/// The search for `count` keys that share a page. The table is read only if a query sees one of
/// them. Without a table, each sequence is a page.
template <class Head>
class PageLookup {
 public:
  PageLookup() = default;

  __forceinline__ PageLookup(const PageTable& table, const Head& head, int key, int count) {
    constexpr Variant kVariant = Head::kOwnVariant;
    const Range visible = head.own_sequence.template visible<kVariant>();
    const int first = kVariant.windowed ? max_of(key, visible.begin) : key;
    if (count == 0 || first >= visible.end || first - key >= count) return;
    if (!kVariant.paged || table.data == nullptr) {
      entry_ = PageEntry(head.batch);
      row_ = head.first_key_row() + key;
      return;
    }
    const auto [index, row] = table.page_size.divide(head.first_key_row() + key);
    entry_ = PageEntry::read<kVariant.peeks>(table, head.batch, index);
    row_ = row;
  }

  [[nodiscard]] __forceinline__ PlaceInCache place(const PageTable& table) const {
    if (row_ < 0) return {PlaceInCache::kNotNeeded, 0};
    return {entry_.page(table), row_};
  }

 private:
  PageEntry entry_;
  int row_ = -1;
};

template <class Head>
__forceinline__ PlaceInCache find_keys(const PageTable& table, const Head& head, int key,
                                       int count = 1) {
  return PageLookup<Head>(table, head, key, count).place(table);
}

/// Counted from the first row of page 0.
__forceinline__ FoundRow row_in(const Tensor<const char>& cache, PlaceInCache place) {
  return {static_cast<u32>(place.page) * cache.batch_stride +
              static_cast<u32>(place.row) * cache.row_stride,
          place.page >= 0};
}

/// Gives a warp the places of a sequence's runs of keys in turn. Its lanes look up 32 runs at a
/// time or, where a run may span pages, 32 keys. They do that one turn before it is needed.
/// A run begins every kStride keys, which may be negative.
template <class Head, int kStride>
class RunFinder {
 public:
  __forceinline__ RunFinder(const PageTable& table, const Head& head, int first_key)
      : table_(table), head_(head), key_(first_key) {
    if constexpr (Head::kPaged) look_up();
  }

  /// Of the next run, if the table has whole runs.
  __forceinline__ PlaceInCache next_run() {
    if constexpr (!Head::kPaged) return find_keys(table_, head_, take_keys(kStep), kPageRun);
    return of_lane(take_lanes(1));
  }

  /// Otherwise this moves on to the next run, and rows_in() finds its keys.
  __forceinline__ void next_keys() { first_lane_ = take_lanes(kPageRun); }

  /// A function from a key of that run to its FoundRow. Each lane multiplies out its own key's.
  [[nodiscard]] __forceinline__ auto rows_in(const Tensor<const char>& cache) const {
    constexpr u32 kNowhere = 1 << 14;  // the high word of an offset that no memory has
    const FoundRow own = row_in(cache, own_);
    const u32 low = static_cast<u32>(own.offset);
    const u32 high = own.exists ? static_cast<u32>(own.offset >> 32) : kNowhere;
    return [low, high, first = first_lane_](int key) {
      const u32 its_high = ptx::broadcast(high, first + key);
      const u64 offset = u64{its_high} << 32 | ptx::broadcast(low, first + key);
      return FoundRow{static_cast<i64>(offset), its_high != kNowhere};
    };
  }

  /// A length beyond the cache counts as a missing page.
  __forceinline__ void miss_if(bool condition) { has_met_missing_ |= condition; }

  /// In this lane.
  [[nodiscard]] __forceinline__ bool has_met_missing_page() const { return has_met_missing_; }

 private:
  static constexpr u32 kStep = static_cast<u32>(kStride);

  /// Keys count modulo 2^32. Those that pass 2^31, or fall below 0, are never visible.
  __forceinline__ int take_keys(u32 count, u32 skipped = 0) {
    const u32 first = key_ + skipped;
    key_ += count;
    return static_cast<int>(min_of(first, ~0U >> 1));
  }

  [[nodiscard]] __forceinline__ PlaceInCache of_lane(int source) const {
    return {static_cast<int>(ptx::broadcast(own_.page, source)),
            static_cast<int>(ptx::broadcast(own_.row, source))};
  }

  __forceinline__ void look_up() {
    const bool is_whole = table_.has_whole_runs;
    const u32 own = is_whole ? lane() * kStep : lane() / kPageRun * kStep + lane() % kPageRun;
    ahead_ = {table_, head_, take_keys((is_whole ? 32 : 32 / kPageRun) * kStep, own),
              is_whole ? kPageRun : 1};
  }

  __forceinline__ int take_lanes(int count) {
    const int first = next_lane_;
    if (first == 0) {
      own_ = ahead_.place(table_);
      has_met_missing_ |= own_.page == PlaceInCache::kMissing;
      look_up();
    }
    next_lane_ = (first + count) % 32;
    return first;
  }

  const PageTable& table_;
  const Head& head_;
  u32 key_;
  int first_lane_ = 0;
  int next_lane_ = 0;
  bool has_met_missing_ = false;
  PlaceInCache own_{};
  PageLookup<Head> ahead_;
};

/// Starts the copy of a tile of a sequence's keys or values from `first_key` on, which kThreads
/// share.
template <int kThreads, bool kAsync, class Layout, class Head, class Columns>
__forceinline__ void copy_from_cache(SharedTile<Layout> to, const Tensor<const char>& cache,
                                     const ForwardProblem& problem, const Head& head, int first_key,
                                     Columns columns) {
  using Copy = TileCopy<Layout, Layout::kRows, kThreads, const char,
                        Head::kOwnVariant.kv_element(Layout::kElement)>;
  const Copy copy(to, cache.at(0, head.kv_head(problem), 0), 0);
  const bool takes_runs = problem.pages.has_whole_runs && Copy::kRowsPerPass <= kPageRun;
  if (!takes_runs) {
    return copy.template gather<kAsync>(
        [&](int pass, int rest) {
          return row_in(cache, find_keys(problem.pages, head, first_key + pass + rest));
        },
        columns);
  }

  FoundRow runs[Layout::kRows / kPageRun];
#pragma unroll
  for (int run = 0; run < Layout::kRows / kPageRun; ++run) {
    runs[run] = row_in(cache, find_keys(problem.pages, head, first_key + run * kPageRun, kPageRun));
  }
  const VisibleKeys visible(problem, head, first_key);
  copy.template gather<kAsync>(
      [&](int pass, int rest) {
        const FoundRow run = runs[pass / kPageRun];
        return FoundRow{run.offset + (pass % kPageRun + rest) * cache.row_stride,
                        run.exists && visible.holds(pass + rest)};
      },
      columns);
}

}  // namespace tileattn::device
