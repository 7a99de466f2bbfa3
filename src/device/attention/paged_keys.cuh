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

template <bool kPeeks = false>
__forceinline__ int read_page(const PageTable& table, int batch, int column) {
  const char* entry = table.data + batch * table.batch_stride + column * table.entry_stride;
  const u64 page = load_index<kPeeks>(entry, table.is_64_bit);
  return page < static_cast<u32>(table.pages) ? static_cast<int>(page) : PlaceInCache::kMissing;
}

/// The place of kCount keys that share a page. The table is read only if a query sees one of them.
/// Without a table, each sequence is a page.
template <int kCount, Element kElement, Variant kVariant>
__forceinline__ PlaceInCache find_keys(const PageTable& table,
                                       const SequenceHead<kElement, kVariant>& head, int key) {
  const Range visible = head.own_sequence.template visible<kVariant>();
  if (key >= visible.end ||
      (kVariant.windowed && max_of(key, visible.begin) >= min_of(key + kCount, visible.end))) {
    return {PlaceInCache::kNotNeeded, 0};
  }
  if constexpr (!kVariant.paged) return {head.batch, head.first_key_row() + key};
  if (table.data == nullptr) return {head.batch, key};
  const auto [index, row] = table.page_size.divide(key);
  return {read_page<kVariant.peeks>(table, head.batch, index), row};
}

/// Gives a warp the places of a sequence's runs of keys in turn. Its lanes look up 32 at a time.
template <class Head>
class RunFinder {
 public:
  __forceinline__ RunFinder(const PageTable& table, const Head& head, int first_key)
      : table_(table), head_(head), first_key_(first_key) {}

  __forceinline__ PlaceInCache next() {
    if constexpr (!Head::kPaged) {
      return find_keys<kPageRun>(table_, head_, first_key_ + static_cast<int>(count_++) * kPageRun);
    }
    const int source_lane = static_cast<int>(count_ % 32);
    if (source_lane == 0) {
      own_ = find_keys<kPageRun>(table_, head_,
                                 first_key_ + static_cast<int>(count_ + lane()) * kPageRun);
      has_met_missing_ |= own_.page == PlaceInCache::kMissing;
    }
    ++count_;
    return {static_cast<int>(ptx::broadcast(own_.page, source_lane)),
            static_cast<int>(ptx::broadcast(own_.row, source_lane))};
  }

  /// The place of a single key, for each lane.
  __forceinline__ PlaceInCache find(int key) {
    const PlaceInCache place = find_keys<1>(table_, head_, key);
    has_met_missing_ |= place.page == PlaceInCache::kMissing;
    return place;
  }

  /// A length beyond the cache counts as a missing page.
  __forceinline__ void miss_if(bool condition) { has_met_missing_ |= condition; }

  [[nodiscard]] __forceinline__ bool has_met_missing_page() const {
    return ptx::any_lane(has_met_missing_);
  }

 private:
  const PageTable& table_;
  const Head& head_;
  int first_key_;
  u32 count_ = 0;
  bool has_met_missing_ = false;
  PlaceInCache own_{};
};

/// Null if zeros must stand in.
__forceinline__ const char* address_in(const Tensor<const char>& cache, int kv_head,
                                       PlaceInCache place) {
  return place.page < 0 ? nullptr : cache.at(place.page, kv_head, place.row);
}

/// Starts the copy of a tile of a sequence's keys or values from `first_key` on, which kThreads
/// share.
template <int kThreads, bool kAsync, class Layout, class Head, class Columns>
__forceinline__ void copy_from_cache(SharedTile<Layout> to, const Tensor<const char>& cache,
                                     const ForwardProblem& problem, const Head& head, int first_key,
                                     Columns columns) {
  using Copy = TileCopy<Layout, Layout::kRows, kThreads, const char>;
  const Copy copy(to, cache.data, 0);
  const int kv_head = head.kv_head(problem);
  if (Copy::kRowsPerPass > kPageRun || !problem.pages.has_whole_runs) {
    return copy.template gather<kAsync>(
        [&](int pass, int rest) {
          return address_in(cache, kv_head,
                            find_keys<1>(problem.pages, head, first_key + pass + rest));
        },
        columns);
  }

  const char* runs[Layout::kRows / kPageRun];
#pragma unroll
  for (int run = 0; run < Layout::kRows / kPageRun; ++run) {
    runs[run] = address_in(cache, kv_head,
                           find_keys<kPageRun>(problem.pages, head, first_key + run * kPageRun));
  }
  const VisibleKeys visible(problem, head, first_key);
  copy.template gather<kAsync>(
      [&](int pass, int rest) {
        const char* run = runs[pass / kPageRun];
        return run != nullptr && visible.holds(pass + rest)
                   ? run + (pass % kPageRun + rest) * cache.row_stride
                   : nullptr;
      },
      columns);
}

}  // namespace tileattn::device
