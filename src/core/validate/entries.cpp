#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "core/describe.hpp"
#include "core/scales.hpp"
#include "core/validate/paging.hpp"

namespace tileattn {
namespace {

using std::int64_t;

/// A tail of entries that are 0 or less is an unused one.
void check_offset_entries(const Requests& requests, TokenNames names) {
  const auto entry = [&](int64_t index) { return read_index(requests.cu_seqlens, index); };
  int64_t last = requests.batch;
  while (last > 0 && entry(last) <= 0) --last;
  for (int64_t i = 0, least = 0; i <= last; least = entry(i++)) {
    if (entry(i) < least || entry(i) > requests.new_tokens) {
      refuse(names.offsets, "[", i, "] is ", entry(i), ", but it must be from ", least, " to ",
             requests.new_tokens, ": offsets never fall, and stay within the rows of ",
             names.tokens);
    }
  }
}

/// Checks the length of each request that has new tokens, and calls f(request, length, tokens).
template <class F>
void for_each_request(const Requests& requests, TokenNames names, bool is_strict, F f) {
  if (is_strict && requests.cu_seqlens) check_offset_entries(requests, names);
  const int64_t used = used_sequences(requests.batch, requests.cu_seqlens);
  for (int64_t request = 0; request < used; ++request) {
    const Span rows = token_rows(requests.cu_seqlens, request, used, requests.new_tokens);
    const int64_t tokens = rows.end - rows.begin;
    if (tokens == 0) continue;
    const int64_t length = read_index(requests.cache.lengths, request);
    if (length > requests.capacity || (is_strict && length < tokens)) {
      refuse("seqlens_k"_arg, "[", request, "] is ", length, ", but it must be from ", tokens,
             ", the request's new tokens, to ", requests.capacity, ", the most that it can hold");
    }
    if (const Strided& starts = requests.cache.starts; starts && is_strict) {
      if (const int64_t start = read_index(starts, request); start < 0 || start > length) {
        refuse("key_starts"_arg, "[", request, "] is ", start, ", but it must be from 0 to ",
               length, ", the request's ", "seqlens_k"_arg);
      }
    }
    if (length > 0) f(request, length, tokens);
  }
}

/// Checks each page that holds some of a request's `keys`, and calls f(page, rows).
template <class F>
void for_each_page(const Cache& cache, int64_t request, Span keys, F f) {
  if (!cache.table || keys.begin >= keys.end) return;
  for (int64_t column = keys.begin / cache.page_size; column * cache.page_size < keys.end;
       ++column) {
    const int64_t page = read_index(cache.table, request, column * cache.table.key_stride);
    if (page < 0 || page >= cache.pages) {
      refuse("page_table"_arg, "[", request, ", ", column, "] is ", page,
             ", but it must be from 0 to ", cache.pages - 1, ", a page of ", "k_cache"_arg);
    }
    const int64_t first = column * cache.page_size;
    f(page,
      Span{std::max<int64_t>(keys.begin - first, 0), std::min(keys.end - first, cache.page_size)});
  }
}

void check_pages(const Cache& cache, int64_t request, Span keys) {
  for_each_page(cache, request, keys, [](int64_t /*page*/, Span /*rows*/) {});
}

/// The rows among `keys` that so many queries see from `position` on. Its end may lie before its
/// beginning.
Span seen_rows(const Problem& problem, int64_t position, int64_t queries, Span keys) {
  const int64_t row = keys.begin + position;
  return {problem.lookback ? std::max(row - *problem.lookback, keys.begin) : keys.begin,
          problem.causal ? std::min(row + queries + problem.lookahead, keys.end) : keys.end};
}

struct WrittenRows {
  int64_t page;
  Span rows;
  int64_t request;
};

void check_rows_apart(std::vector<WrittenRows> writes) {
  std::ranges::sort(writes, {}, [](const WrittenRows& write) {
    return std::tuple(write.page, write.rows.begin, write.request);
  });
  const auto clash =
      std::ranges::adjacent_find(writes, [](const WrittenRows& one, const WrittenRows& next) {
        return one.page == next.page && next.rows.begin < one.rows.end;
      });
  if (clash == writes.end()) return;
  refuse("page_table"_arg, " makes requests ", clash[0].request, " and ", clash[1].request,
         " both append to row ", clash[1].rows.begin, " of page ", clash->page,
         ", but a row takes one token; copy a shared page first");
}

void check_slot_entries(const AppendProblem& problem, bool is_strict) {
  std::vector<std::pair<int64_t, int64_t>> writes;
  for (int64_t token = 0; token < problem.requests.new_tokens; ++token) {
    const int64_t slot = read_index(problem.slots, token);
    if (slot >= problem.requests.capacity) {
      refuse("slots"_arg, "[", token, "] is ", slot, ", but ", "k_cache"_arg, " has only ",
             problem.requests.capacity, " slots");
    }
    if (is_strict && slot >= 0) writes.emplace_back(slot, token);
  }
  std::ranges::sort(writes);
  const auto clash = std::ranges::adjacent_find(writes, {}, &std::pair<int64_t, int64_t>::first);
  if (clash == writes.end()) return;
  refuse("slots"_arg, " gives tokens ", clash[0].second, " and ", clash[1].second,
         " both the slot ", clash->first, ", but a slot takes one token");
}

void check_position_entries(const AppendProblem& problem) {
  const Strided& positions = problem.positions;
  for (int64_t sequence = 0; sequence < problem.requests.batch; ++sequence) {
    for (int64_t row = 0; row < problem.requests.new_tokens; ++row) {
      const int64_t position = read_index(positions, sequence, row * positions.key_stride);
      if (position >= 0 && position < problem.rotary.positions) continue;
      refuse("positions"_arg, " puts a token at ", position, ", but ", "cos"_arg, " has only ",
             problem.rotary.positions, " positions, from 0 on");
    }
  }
}

/// Calls f(sequence) for each one that has rows. The scales of the others are never read.
template <class F>
void for_each_sequence(const Requests& requests, const Strided& cu_seqlens_k, F f) {
  const int64_t used = used_sequences(requests.batch, requests.cu_seqlens, cu_seqlens_k);
  for (int64_t sequence = 0; sequence < used; ++sequence) {
    const Span rows = token_rows(requests.cu_seqlens, sequence, used, requests.new_tokens);
    if (rows.begin < rows.end) f(sequence);
  }
}

/// Also checks the page of each key that its query sees.
void check_index_entries(const Problem& problem) {
  const int64_t used = used_sequences(problem.batch, problem.cu_seqlens_q, problem.cu_seqlens_k);
  const Strided& indices = problem.key_indices;
  for_each_sequence(requests_of(problem), problem.cu_seqlens_k, [&](int64_t sequence) {
    const Span rows = token_rows(problem.cu_seqlens_q, sequence, used, problem.seq_q);
    const Span keys = key_rows(problem, sequence, used);
    const int64_t length = keys.end - keys.begin;
    const int64_t offset = q_offset_of(problem, sequence, length - (rows.end - rows.begin));
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Span seen = seen_rows(problem, offset + row - rows.begin, 1, keys);
      for (int64_t entry = 0; entry < problem.top_k; ++entry) {
        const int64_t key =
            read_index(indices, sequence, row * indices.row_stride + entry * indices.key_stride);
        if (key >= length) {
          refuse("key_indices"_arg, "[", problem.packed() ? "" : concat(sequence, ", "), row, ", ",
                 entry, "] is ", key, ", but sequence ", sequence, " has only ", length,
                 " keys; a negative entry is skipped");
        }
        if (const int64_t at = keys.begin + key; at >= seen.begin && at < seen.end)
          check_pages(problem.cache, sequence, {at, at + 1});
      }
    }
  });
}

void check_covered_lengths(const Problem& problem) {
  const int64_t used = used_sequences(problem.batch, problem.cu_seqlens_q, problem.cu_seqlens_k);
  for_each_sequence(requests_of(problem), problem.cu_seqlens_k, [&](int64_t sequence) {
    const Span rows = token_rows(problem.cu_seqlens_q, sequence, used, problem.seq_q);
    const Span keys = key_rows(problem, sequence, used);
    const auto [most_queries, most_keys] = *problem.covered;
    if (rows.end - rows.begin <= most_queries && keys.end - keys.begin <= most_keys) return;
    refuse("block_mask"_arg, " covers ", most_queries, " queries and ", most_keys,
           " keys, but sequence ", sequence, " has ", rows.end - rows.begin, " and ",
           keys.end - keys.begin);
  });
}

}  // namespace

void check_entries(const Problem& problem, bool is_strict) {
  if (problem.q_scale.tensor || problem.k_scale.tensor || problem.v_scale.tensor) {
    for_each_sequence(requests_of(problem), problem.cu_seqlens_k, [&](int64_t sequence) {
      check_scale_entries("q_scale", problem.q_scale, sequence, problem.kv_heads);
      check_scale_entries("k_scale", problem.k_scale, sequence, problem.kv_heads);
      check_scale_entries("v_scale", problem.v_scale, sequence, problem.kv_heads);
    });
  }
  if (problem.paged()) {
    for_each_request(
        requests_of(problem), kQueryNames, is_strict,
        [&](int64_t request, int64_t /*length*/, int64_t queries) {
          if (problem.top_k) return;
          const Span keys = key_rows(problem, request, problem.batch);
          const int64_t offset = q_offset_of(problem, request, keys.end - keys.begin - queries);
          check_pages(problem.cache, request, seen_rows(problem, offset, queries, keys));
        });
  }
  if (problem.top_k) check_index_entries(problem);
  if (problem.covered) check_covered_lengths(problem);
}

void check_entries(const AppendProblem& problem, bool is_strict) {
  if (problem.k_scale.tensor || problem.v_scale.tensor) {
    for_each_sequence(problem.requests, {}, [&](int64_t sequence) {
      check_scale_entries("k_scale", problem.k_scale, sequence, problem.kv_heads);
      check_scale_entries("v_scale", problem.v_scale, sequence, problem.kv_heads);
    });
  }
  if (problem.positions) return check_position_entries(problem);
  if (problem.slots) return check_slot_entries(problem, is_strict);
  std::vector<WrittenRows> writes;
  for_each_request(problem.requests, kNewKeyNames, is_strict,
                   [&](int64_t request, int64_t length, int64_t tokens) {
                     if (length > problem.rotary.positions) {
                       refuse("seqlens_k"_arg, "[", request, "] is ", length,
                              ", but rotary_cos has only ", problem.rotary.positions, " positions");
                     }
                     const Span keys{std::max<int64_t>(length - tokens, 0), length};
                     for_each_page(problem.requests.cache, request, keys,
                                   [&](int64_t page, Span rows) {
                                     if (is_strict) writes.push_back({page, rows, request});
                                   });
                   });
  check_rows_apart(std::move(writes));
}

}  // namespace tileattn
