#include "cuda/common/arguments.hpp"

#include <algorithm>
#include <limits>

#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

using std::int64_t;

const char* bytes_of(const Strided& operand) { return static_cast<const char*>(operand.data); }

/// From `skipped` elements on.
device::PerSequence per_sequence(const Strided& operand, int64_t skipped = 0) {
  if (!operand) return {};
  const int64_t size = size_of(operand.dtype);
  return {bytes_of(operand) + skipped * size, operand.batch_stride * size, size == 8};
}

device::PerHead per_head(const Strided& operand) {
  const int64_t size = size_of(operand.dtype);
  return {bytes_of(operand), operand.batch_stride * size, operand.head_stride * size, size == 4};
}

device::Scale scale_of(const Scale& scale) {
  const device::PerHead tensor = per_head(scale.tensor);
  return {tensor.data, tensor.batch_stride, tensor.head_stride, scale.tensor ? 1 : scale.number};
}

device::PerScore per_score(const Strided& operand) {
  const int64_t size = size_of(operand.dtype);
  const bool is_aligned =
      (reinterpret_cast<std::uintptr_t>(operand.data) & size) == 0 &&
      (operand.batch_stride | operand.head_stride | operand.row_stride) % 2 == 0;
  return {.rows = {bytes_of(operand), operand.batch_stride * size, operand.head_stride * size,
                   operand.row_stride * size},
          .key_stride = operand.key_stride * size,
          .in_pairs = is_aligned && operand.key_stride == 1};
}

device::KeyIndices key_indices_of(const Problem& problem) {
  const device::PerScore entries = per_score(problem.key_indices);
  return {entries.rows.data,
          entries.rows.batch_stride,
          entries.rows.row_stride,
          entries.key_stride,
          static_cast<int>(problem.top_k.value_or(0)),
          problem.key_indices.dtype == DType::int64};
}

device::Reach reach_of(const Problem& problem) {
  constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max() / 2;
  return {problem.lookback.value_or(kUnbounded), problem.causal ? problem.lookahead : kUnbounded};
}

device::Raggedness raggedness_of(const Problem& problem) {
  const Strided& keys = problem.packed() ? problem.cu_seqlens_k : problem.key_range;
  return {.batch_size = static_cast<int>(problem.batch),
          .used_sequences = nullptr,
          .query_starts = per_sequence(problem.cu_seqlens_q),
          .key_starts = per_sequence(problem.paged() ? problem.cache.starts : keys),
          .key_ends = problem.paged() ? per_sequence(problem.cache.lengths)
                                      : per_sequence(problem.key_range, keys.key_stride),
          .offsets = per_sequence(problem.q_offsets),
          .shares_offset = problem.q_offset.has_value(),
          .reach = reach_of(problem)};
}

device::PageTable page_table_of(const Problem& problem, int max_decode_queries) {
  if (!problem.paged())
    return {.pages = static_cast<int>(problem.batch), .most_decoded = max_decode_queries};
  const Cache& cache = problem.cache;
  const int64_t size = size_of(cache.table.dtype);
  return {.data = bytes_of(cache.table),
          .batch_stride = cache.table.batch_stride * size,
          .entry_stride = cache.table.key_stride * size,
          .page_size = device::Divisor(static_cast<int>(
              std::clamp<int64_t>(cache.page_size, 1, std::max<int64_t>(problem.seq_k, 1)))),
          .pages = static_cast<int>(cache.pages),
          .most_decoded = max_decode_queries,
          .is_64_bit = size == 8,
          .has_whole_runs = has_whole_runs(problem)};
}

TileGrid grid_of(std::string_view name, const ProblemShape& shape, int64_t rows, int64_t heads,
                 int tile_rows) {
  const int64_t sequences =
      shape.features.paged ? std::min(shape.batch, rows / (shape.max_decode_queries + int64_t{1}))
                           : shape.batch;
  // A slot more for each sequence, for the rows before the first and for those after the last.
  const int64_t blocks = shape.packed() ? rows / tile_rows + sequences + 2
                                        : device::ceil_div<int64_t>(rows, tile_rows);
  const double tiles =
      static_cast<double>(shape.batch_axis() * heads) * static_cast<double>(blocks);
  if (tiles >= 0x1p30) {
    refuse(name, " has ", tiles, " tiles of ", tile_rows,
           " rows, but one GPU call takes fewer than 2^30; split the batch");
  }
  return {static_cast<int>(shape.batch_axis()), static_cast<int>(heads), static_cast<int>(blocks)};
}

}  // namespace

TileGrid query_grid(const ProblemShape& shape, int tile_rows, int tile_heads) {
  const int64_t heads = tile_heads == 1
                            ? shape.heads
                            : shape.kv_heads * device::ceil_div<int64_t>(shape.group(), tile_heads);
  return grid_of("q", shape, shape.seq_q, heads, tile_rows);
}

TileGrid key_grid(const ProblemShape& shape, int tile_rows, int splits) {
  return grid_of("k", shape, shape.seq_k, shape.kv_heads * splits, tile_rows);
}

device::TileOrder query_order(const ProblemShape& shape, const TileGrid& grid,
                              const runtime::Gpu& gpu) {
  // Tiles of equal length gain nothing from being mixed.
  if (!shape.features.causal && !shape.packed() && !shape.wants_lists()) return grid.order(1);
  const int64_t kv_head_bytes = std::max<int64_t>(shape.longest_k(), 1) * shape.key_bytes();
  const int64_t kv_heads = std::max<int64_t>(gpu.l2_bytes / 3 / kv_head_bytes, 1);
  // Sections of equal size, so that the last one is wide enough to balance.
  const int64_t all_kv_heads = grid.batch * shape.kv_heads;
  const int64_t sections = device::ceil_div(all_kv_heads, kv_heads);
  return grid.order(
      static_cast<int>(device::ceil_div(all_kv_heads, sections) * (grid.heads / shape.kv_heads)));
}

device::ForwardProblem forward_arguments(const Problem& problem, const ProblemShape& shape) {
  return {
      .out = in_bytes(problem.out, problem.dtype),
      .lse = in_bytes<char>(problem.lse, sizeof(float)),
      .whole = {{0, static_cast<int>(problem.seq_q)},
                {0, static_cast<int>(problem.seq_k)},
                problem.q_offset.value_or(problem.seq_k - problem.seq_q),
                reach_of(problem)},
      .dim = static_cast<int>(problem.dim),
      .dim_v = static_cast<int>(problem.dim_v),
      .group = device::Divisor(problem.empty() ? 1 : static_cast<int>(shape.group())),
      .scalars = problem.scalars,
      .ragged = raggedness_of(problem),
      .slopes = per_head(problem.alibi_slopes),
      .sinks = per_head(problem.sinks),
      .bias = per_score(problem.bias),
      .mask = per_score(problem.mask),
      .seed = reinterpret_cast<const char*>(problem.seed),
      .dropout = device::DropoutRate::of(problem.dropout),
      .pages = page_table_of(problem, shape.max_decode_queries),
      .saved = {in_bytes<char>(problem.residuals, 1),
                in_bytes<char>(problem.row_sums, sizeof(device::RowSum))},
      .scales = {scale_of(problem.q_scale), scale_of(problem.k_scale), scale_of(problem.v_scale),
                 problem.softcap == 0 && !problem.bias && !problem.scales_first()},
      .key_indices = key_indices_of(problem),
      .max_scores = in_bytes<char>(problem.max_scores, sizeof(float)),
  };
}

device::PageCheck page_check(const Problem& problem, const device::PageTable& table) {
  using device::PageCheck;
  constexpr std::int64_t kMostBlocks = 2048;  // about what a GPU holds at once
  const std::int64_t entries = table.data == nullptr ? 0 : problem.seq_k / table.page_size.value();
  const std::int64_t wanted =
      device::ceil_div(entries, std::int64_t{PageCheck::kThreads} * PageCheck::kLoadsAtOnce);
  const auto each =
      static_cast<int>(std::max<std::int64_t>(std::min(wanted, kMostBlocks / problem.batch), 1));
  return {static_cast<int>(problem.batch) * each, device::Divisor(each),
          static_cast<int>(problem.heads)};
}

}  // namespace tileattn::cuda
