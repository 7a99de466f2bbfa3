// Finding a sample's keys and values in a cache.
#pragma once

#include "device/attention/sample_head.cuh"
#include "device/tile/copy.cuh"

namespace tileattn::device {

struct PlaceInCache {
  int page;  ///< -1 if there is none, and zeros must stand in
  int row;
};

/// The table is not read past the sample's last key. Without one, each sample is a page.
template <Element kElement, Variant kVariant>
__forceinline__ PlaceInCache find_key(const PageTable& table,
                                      const SampleHead<kElement, kVariant>& sample, int key) {
  if (key >= sample.own_sequence.keys) return {-1, 0};
  if constexpr (!kVariant.paged) return {sample.sample, sample.first_key_row() + key};
  if (table.data == nullptr) return {sample.sample, key};
  const auto [index, row] = table.page_size.divide(key);
  const char* entry = table.data + sample.sample * table.sample_stride + index * table.entry_stride;
  const u64 page = load_index<kVariant.peeks>(entry, table.is_64_bit);
  return {page < static_cast<u32>(table.pages) ? static_cast<int>(page) : -1, row};
}

/// Gives a warp the places of a sample's runs of keys in turn. Its lanes look up 32 at a time.
template <class Sample>
class RunFinder {
 public:
  __forceinline__ RunFinder(const PageTable& table, const Sample& sample, int first_key)
      : table_(table), sample_(sample), first_key_(first_key) {}

  __forceinline__ PlaceInCache next() {
    if constexpr (!Sample::kPaged) {
      return find_key(table_, sample_, first_key_ + static_cast<int>(count_++) * kPageRun);
    }
    const int in_turn = static_cast<int>(count_ % 32);
    if (in_turn == 0) {
      own_ = find_key(table_, sample_, first_key_ + static_cast<int>(count_ + lane()) * kPageRun);
    }
    ++count_;
    return {static_cast<int>(ptx::broadcast(own_.page, in_turn)),
            static_cast<int>(ptx::broadcast(own_.row, in_turn))};
  }

 private:
  const PageTable& table_;
  const Sample& sample_;
  int first_key_;
  u32 count_ = 0;
  PlaceInCache own_{};
};

/// Null if zeros must stand in.
template <class Sample>
__forceinline__ const char* address_of_key(const Tensor<const char>& cache,
                                           const ForwardProblem& problem, const Sample& sample,
                                           int key) {
  const auto [page, row] = find_key(problem.pages, sample, key);
  return page < 0 ? nullptr : cache.at(page, sample.kv_head(problem), row);
}

/// Starts a TileCopy of a sample's keys or values from `first_key` on, looking up every row.
template <bool kAsync, class Copy, class Sample, class Columns>
__forceinline__ void gather_from_cache(const Copy& copy, const Tensor<const char>& cache,
                                       const ForwardProblem& problem, const Sample& sample,
                                       int first_key, Columns columns) {
  copy.template gather<kAsync>(
      [&](int pass, int rest) {
        return address_of_key(cache, problem, sample, first_key + pass + rest);
      },
      columns);
}

/// The same for a whole tile, which kThreads share, with fewer lookups where the pages allow it.
template <int kThreads, bool kAsync, class Layout, class Sample, class Columns>
__forceinline__ void copy_from_cache(SharedTile<Layout> to, const Tensor<const char>& cache,
                                     const ForwardProblem& problem, const Sample& sample,
                                     int first_key, Columns columns) {
  using Copy = TileCopy<Layout, Layout::kRows, kThreads, const char>;
  const Copy copy(to, cache.data, 0);
  if (Copy::kRowsPerPass > kPageRun || !problem.pages.has_whole_runs) {
    return gather_from_cache<kAsync>(copy, cache, problem, sample, first_key, columns);
  }

  const char* runs[Layout::kRows / kPageRun];
#pragma unroll
  for (int run = 0; run < Layout::kRows / kPageRun; ++run) {
    runs[run] = address_of_key(cache, problem, sample, first_key + run * kPageRun);
  }
  const int keys = sample.own_sequence.keys - first_key;
  copy.template gather<kAsync>(
      [&](int pass, int rest) {
        const char* run = runs[pass / kPageRun];
        return run != nullptr && pass + rest < keys
                   ? run + (pass % kPageRun + rest) * cache.row_stride
                   : nullptr;
      },
      columns);
}

}  // namespace tileattn::device
