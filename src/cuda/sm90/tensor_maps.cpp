#include <array>

#include "core/describe.hpp"
#include "cuda/sm90/family.hpp"
#include "device/shared/swizzle.hpp"
#include "runtime/tensor_map.hpp"

namespace tileattn::cuda::sm90 {
namespace {

using std::uint64_t;

/// Along the axes of a Corner.
using MapSizes = std::array<uint64_t, 5>;

MapSizes sizes_of(const TensorMaps& maps, uint64_t dim, uint64_t seq, uint64_t heads) {
  const Problem& problem = maps.call.problem;
  return {dim, seq, maps.is_ragged ? seq : 1, heads,
          problem.packed() ? 1 : uint64_t(problem.batch)};
}

void encode(device::TensorMap& map, const TensorMaps& maps, const Rows<const void>& rows,
            DType dtype, MapSizes sizes, int box_rows, int box_heads = 1) {
  const uint64_t bytes = size_of(dtype);
  const int panel =
      device::panel_columns(device::element_of(ProblemClass{.dtype = dtype}), maps.d_head);
  sizes[0] = sizes[0] * bytes / 2;  // two e4m3 count as one element
  runtime::encode_tensor_map(
      &map, {.data = rows.data,
             .sizes = sizes,
             .strides = {rows.row_stride * bytes, rows.row_stride * bytes, rows.head_stride * bytes,
                         rows.batch_stride * bytes},
             .box_columns = static_cast<std::uint32_t>(panel * bytes / 2),
             .box_rows = static_cast<std::uint32_t>(box_rows),
             .box_heads = static_cast<std::uint32_t>(box_heads)});
}

}  // namespace

void TensorMaps::like_q(device::TensorMap& map, const Rows<const void>& rows, std::int64_t dim,
                        int box_rows, int box_heads) const {
  const Problem& problem = call.problem;
  encode(map, *this, rows, problem.q_dtype(), sizes_of(*this, dim, problem.seq_q, problem.heads),
         box_rows, box_heads);
}

void TensorMaps::like_out(device::TensorMap& map, const Rows<const void>& rows,
                          int box_rows) const {
  const Problem& problem = call.problem;
  encode(map, *this, rows, problem.dtype,
         sizes_of(*this, problem.dim_v, problem.seq_q, problem.heads), box_rows);
}

void TensorMaps::like_k(device::TensorMap& map, const Rows<const void>& rows, std::int64_t dim,
                        int box_rows) const {
  const Problem& problem = call.problem;
  const device::Range visible =
      is_ragged ? device::Range{0, static_cast<int>(problem.seq_k)}
                : call.arguments.whole.visible<with_any_window(device::Variant{})>();
  if (visible.begin == visible.end) return like_q(map, problem.q, problem.dim, box_rows);
  MapSizes sizes = sizes_of(*this, dim, problem.seq_k, problem.kv_heads);
  if (problem.paged()) {
    sizes = {sizes[0], uint64_t(problem.cache.page_size), 1, sizes[3],
             uint64_t(problem.cache.pages)};
  } else if (!is_ragged) {  // rows count from the first visible key, and end with the last
    sizes[1] = visible.end - visible.begin;
    sizes[2] = visible.begin + 1;
  }
  encode(map, *this, rows, problem.kv_dtype(), sizes, box_rows);
}

void TensorMaps::of_pool(device::TensorMap& map, const WidePool& pool, std::int64_t first_column,
                         std::int64_t dim, int box_rows) const {
  const Problem& problem = call.problem;
  const std::int64_t head = problem.dim + problem.dim_v;
  const char* const data = call.workspace() + pool.keys_at + first_column * size_of(problem.dtype);
  encode(map, *this, {data, 0, problem.kv_heads * head, head}, problem.dtype,
         {uint64_t(dim), uint64_t(pool.rows), 1, uint64_t(problem.kv_heads), 1}, box_rows);
}

}  // namespace tileattn::cuda::sm90
