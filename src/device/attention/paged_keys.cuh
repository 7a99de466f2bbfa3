// Finding a sample's keys and values in a cache.
#pragma once

#include "device/attention/sample_head.cuh"
#include "device/tile/copy.cuh"

namespace tileattn::device {

struct PlaceInCache {
  int page;  ///< -1 if there is none, and zeros must stand in
  int row;
};

/// The table is not read past the sample's last key.
template <Element kElement, Variant kVariant>
__forceinline__ PlaceInCache find_key(const PageTable& table,
                                      const SampleHead<kElement, kVariant>& sample, int key) {
  if (key >= sample.own_sequence.keys) return {-1, 0};
  if (table.data == nullptr) return {sample.sample, key};
  const auto [index, row] = table.page_size.divide(key);
  const char* entry = table.data + sample.sample * table.sample_stride + index * table.entry_stride;
  const u64 page = table.is_64_bit ? ptx::load_bits<8>(entry) : ptx::load_bits<4>(entry);
  return {page < static_cast<u32>(table.pages) ? static_cast<int>(page) : -1, row};
}

/// Starts to fill a tile with a sample's keys or values from `first_key` on. kThreads share that.
template <int kThreads, bool kAsync, class Layout, class Sample, class Columns>
__forceinline__ void copy_from_cache(SharedTile<Layout> to, const Tensor<const char>& cache,
                                     const ForwardProblem& problem, const Sample& sample,
                                     int first_key, Columns columns) {
  using Copy = TileCopy<Layout, Layout::kRows, kThreads, const char>;
  const Copy copy(to, cache.data, 0);
  const int kv_head = sample.kv_head(problem);
  const auto address_of = [&](int key) {
    const auto [page, row] = find_key(problem.pages, sample, first_key + key);
    return page < 0 ? nullptr : cache.at(page, kv_head, row);
  };
  if (Copy::kRowsPerPass > kPageRun || !problem.pages.has_whole_runs) {
    copy.template gather<kAsync>([&](int pass, int rest) { return address_of(pass + rest); },
                                 columns);
    return;
  }

  const char* runs[Layout::kRows / kPageRun];
#pragma unroll
  for (int run = 0; run < Layout::kRows / kPageRun; ++run) runs[run] = address_of(run * kPageRun);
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
