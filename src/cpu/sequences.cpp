#include "cpu/sequences.hpp"

#include <algorithm>

#include "device/shared/dropout.hpp"

namespace tileattn::cpu {
namespace {

// Beyond every key, yet far from overflowing when a position is added.
constexpr std::int64_t kUnbounded = std::int64_t{1} << 61;

/// The span within [0, size] between an entry and the one that lies `to_end` elements further.
Span read_span(const Strided& tensor, std::int64_t batch, std::int64_t to_end, std::int64_t size) {
  const auto begin = std::clamp<std::int64_t>(read_index(tensor, batch), 0, size);
  return {.begin = begin, .end = std::clamp(read_index(tensor, batch, to_end), begin, size)};
}

Sequence sequence_at(const Problem& problem, std::int64_t batch, std::int64_t used) {
  const Span q_rows = token_rows(problem.cu_seqlens_q, batch, used, problem.seq_q);
  const Span k_rows = key_rows(problem, batch, used);
  const std::int64_t queries = q_rows.end - q_rows.begin;
  const std::int64_t keys = k_rows.end - k_rows.begin;
  const Strided& range = problem.key_range;
  return {.batch = batch,
          .first_query = q_rows.begin,
          .first_key = k_rows.begin,
          .queries = queries,
          .key_rows = keys,
          .keys = range ? read_span(range, batch, range.key_stride, keys) : Span{0, keys},
          .q_offset = q_offset_of(problem, batch, keys - queries),
          .lookback = problem.lookback.value_or(kUnbounded),
          .lookahead = problem.causal ? problem.lookahead : kUnbounded,
          .is_padding = false,
          .chosen = nullptr};
}

Sequence padding(Span q_rows, Span k_rows) {
  Sequence sequence{};
  sequence.first_query = q_rows.begin;
  sequence.first_key = k_rows.begin;
  sequence.queries = q_rows.end - q_rows.begin;
  sequence.key_rows = k_rows.end - k_rows.begin;
  sequence.is_padding = true;
  return sequence;
}

}  // namespace

KeyRun key_run(const Cache& cache, std::int64_t batch, std::int64_t row) {
  if (!cache.table) return {.page = batch, .row = row, .keys = kUnbounded};
  const std::int64_t column = row / cache.page_size;
  const std::int64_t row_in_page = row % cache.page_size;
  const std::int64_t page = read_index(cache.table, batch, column * cache.table.key_stride);
  return {.page = page, .row = row_in_page, .keys = cache.page_size - row_in_page};
}

std::vector<Sequence> sequences_of(const Problem& problem) {
  std::vector<Sequence> sequences;
  const std::int64_t used =
      used_sequences(problem.batch, problem.cu_seqlens_q, problem.cu_seqlens_k);
  sequences.reserve(problem.batch + 2);
  for (std::int64_t batch = 0; batch < problem.batch; ++batch) {
    sequences.push_back(sequence_at(problem, batch, used));
  }
  if (problem.packed()) {
    const auto owned = [&](const Strided& offsets, std::int64_t size) {
      return read_span(offsets, 0, used * offsets.batch_stride, size);
    };
    const Span q_rows = owned(problem.cu_seqlens_q, problem.seq_q);
    const Span k_rows =
        problem.paged() ? Span{0, problem.seq_k} : owned(problem.cu_seqlens_k, problem.seq_k);
    sequences.push_back(padding({0, q_rows.begin}, {0, k_rows.begin}));
    sequences.push_back(padding({q_rows.end, problem.seq_q}, {k_rows.end, problem.seq_k}));
  }
  return sequences;
}

void choose_keys(const Problem& problem, Sequence& sequence, std::int64_t query,
                 std::int64_t* chosen) {
  const Strided& indices = problem.key_indices;
  const std::int64_t position = query + sequence.q_offset;
  const std::int64_t begin = std::max(position - sequence.lookback, sequence.keys.begin);
  const std::int64_t end = std::min(position + sequence.lookahead + 1, sequence.keys.end);
  const std::int64_t first = (sequence.first_query + query) * indices.row_stride;
  std::int64_t count = 0;
  for (std::int64_t entry = 0; begin < end && entry < problem.top_k; ++entry) {
    const std::int64_t key =
        read_index(indices, sequence.batch, first + entry * indices.key_stride);
    if (key >= begin && key < end) chosen[count++] = key;
  }
  sequence.keys = {0, count};
  sequence.lookback = sequence.lookahead = kUnbounded;
  sequence.chosen = chosen;
}

float read_scale(const Scale& scale, std::int64_t batch, std::int64_t kv_head) {
  const Strided& tensor = scale.tensor;
  if (!tensor) return scale.number;
  const std::int64_t at = batch * tensor.batch_stride + kv_head * tensor.head_stride;
  return static_cast<const float*>(tensor.data)[at];
}

float kept_dropout_gain(const Problem& problem) {
  return device::DropoutRate::of(problem.dropout).gain;
}

void draw_dropout_gains(const Problem& problem, std::int64_t batch, std::int64_t head,
                        std::int64_t query, Span keys, float* gains) {
  using device::u32;
  const device::DropoutDraws draws(*problem.seed, static_cast<u32>(batch), static_cast<u32>(head));
  const auto rate = device::DropoutRate::of(problem.dropout);
  auto key = static_cast<u32>(keys.begin);
  for (std::int64_t i = 0; i < keys.end - keys.begin; ++i) {
    gains[i] = rate.keeps(draws(static_cast<u32>(query), key++)) ? rate.gain : 0;
  }
}

}  // namespace tileattn::cpu
