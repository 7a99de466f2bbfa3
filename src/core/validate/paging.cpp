#include "core/validate/paging.hpp"

#include "core/describe.hpp"
#include "core/views.hpp"

namespace tileattn {
namespace {

constexpr std::int64_t kGpuMostPages = (std::int64_t{1} << 31) - 1;
constexpr int kGpuCapacityBits = 30;
constexpr int kCpuCapacityBits = 56;

Strided checked_indices(Argument name, const ConstView& view, int rank, std::string_view axes,
                        const ConstView& k_cache) {
  check_view(name, view, rank, axes);
  check_same_device(name, view, k_cache.device, "k_cache");
  check_index_dtype(name, view);
  require_aligned(name, view);
  return {.data = view.empty() ? nullptr : view.data,
          .dtype = view.dtype,
          .batch_stride = stride_of(view, 0),
          .key_stride = rank == 2 ? stride_of(view, 1) : 0};
}

Strided checked_page_table(const ConstView& table, std::int64_t batch, const ConstView& k_cache) {
  const Strided entries =
      checked_indices("page_table", table, 2, "(batch, pages of a request)", k_cache);
  if (table.shape[0] != batch) {
    refuse("page_table"_arg, " has shape ", table.shape,
           ", but it must have a row for each of the ", batch, " requests");
  }
  if (k_cache.shape[1] == 0) {
    refuse("k_cache"_arg, " has shape ", k_cache.shape, ", but the page size must be at least 1");
  }
  return entries;
}

void check_page_count(const ConstView& k_cache) {
  if (on_gpu(k_cache) && k_cache.shape[0] > kGpuMostPages) {
    refuse("k_cache"_arg, " has ", k_cache.shape[0], " pages, but the GPU takes fewer than 2^31");
  }
}

std::int64_t checked_capacity(const Paging& paging, const ConstView& k_cache) {
  const std::int64_t pages = k_cache.shape[0];
  const std::int64_t page_size = k_cache.shape[1];
  const std::int64_t pages_of_request = paging.page_table ? paging.page_table->shape[1] : 1;
  if (pages == 0 || page_size == 0) return 0;
  check_page_count(k_cache);
  const int bits = on_gpu(k_cache) ? kGpuCapacityBits : kCpuCapacityBits;
  if (pages_of_request > (std::int64_t{1} << bits) / page_size) {
    refuse(paging.page_table ? "page_table"_arg : "k_cache"_arg, " gives a request ",
           pages_of_request, " × ", page_size, " keys, but on ", k_cache.device,
           " it may hold at most 2^", bits);
  }
  return pages_of_request * page_size;
}

}  // namespace

Requests check_paging(const Paging& paging, const ConstView& tokens, const ConstView& k_cache,
                      TokenNames names) {
  Requests requests{.batch = tokens.shape[0], .new_tokens = tokens.shape[1]};
  if (const std::optional<ConstView>& offsets = paging.cu_seqlens) {
    requests.cu_seqlens = checked_indices(names.offsets, *offsets, 1, "(batch + 1,)", k_cache);
    if (offsets->empty()) refuse(names.offsets, " is empty, but it must have batch + 1 entries");
    requests.batch = offsets->shape[0] - 1;
    requests.new_tokens = tokens.shape[0];
  }

  Cache& cache = requests.cache;
  const auto per_request = [&](Argument name, const ConstView& view) {
    const Strided entries = checked_indices(name, view, 1, "(batch,)", k_cache);
    if (view.shape[0] != requests.batch) {
      refuse(name, " has shape ", view.shape, ", but it must be (batch,) = ", Axes{requests.batch},
             ", the batch of ", paging.cu_seqlens ? names.offsets : names.tokens);
    }
    return entries;
  };
  cache.lengths = per_request("seqlens_k", paging.seqlens_k);
  if (paging.key_starts) cache.starts = per_request("key_starts", *paging.key_starts);
  // Packed rows may exist without any request. No length is read then, but it is still a cache.
  if (requests.batch == 0) cache.lengths = requests.cu_seqlens;

  cache.pages = k_cache.shape[0];
  cache.page_size = k_cache.shape[1];
  if (paging.page_table) {
    cache.table = checked_page_table(*paging.page_table, requests.batch, k_cache);
  } else if (cache.pages != requests.batch) {
    refuse("k_cache"_arg, " has shape ", k_cache.shape, ", but without a ", "page_table"_arg,
           " its first axis must be the batch, ", requests.batch);
  }
  requests.capacity = checked_capacity(paging, k_cache);
  return requests;
}

std::pair<Requests, Strided> check_slots(const Slots& slots, const ConstView& tokens,
                                         const ConstView& k_cache) {
  const Strided indices = checked_indices("slots", slots.indices, 1, "(tokens,)", k_cache);
  const Axes shape{tokens.shape[0]};
  if (slots.indices.shape != shape) {
    refuse("slots"_arg, " has shape ", slots.indices.shape, ", but it must be (tokens,) = ", shape,
           ", the tokens of ", "k"_arg);
  }
  check_page_count(k_cache);
  const Cache cache{.pages = k_cache.shape[0], .page_size = k_cache.shape[1]};
  // The sizes of a view without elements are unbounded, and their product could overflow.
  const std::int64_t capacity = k_cache.empty() ? 0 : cache.pages * cache.page_size;
  return {{.batch = 1, .new_tokens = tokens.shape[0], .capacity = capacity, .cache = cache},
          indices};
}

void check_apart_from_paging(Argument name, const ConstView& view, const Paging& paging,
                             TokenNames names) {
  check_apart(name, view, "seqlens_k", paging.seqlens_k);
  if (paging.page_table) check_apart(name, view, "page_table", *paging.page_table);
  if (paging.key_starts) check_apart(name, view, "key_starts", *paging.key_starts);
  if (paging.cu_seqlens) check_apart(name, view, names.offsets, *paging.cu_seqlens);
}

}  // namespace tileattn
