#include "cuda/hopper_maps.hpp"

#include "cuda/forward_arguments.hpp"
#include "device/shared/forward_arguments.hpp"
#include "device/shared/swizzle.hpp"
#include "runtime/tensor_map.hpp"

namespace tileattn::cuda {
namespace {

using std::uint64_t;

constexpr uint64_t kStrideLimit = uint64_t{1} << 39;  // in elements

/// The axes are those of a Corner.
void describe(device::TensorMap& map, const MapMaker& maker, const Rows<const void>& rows,
              const std::array<uint64_t, 5>& sizes, int box_rows) {
  const auto in_bytes = [&](uint64_t stride) {
    return stride * device::bytes_of(device::element_of(maker.problem));
  };
  const uint64_t row_bytes = in_bytes(rows.row_stride);
  runtime::encode_tensor_map(
      &map,
      {.data = rows.data,
       .sizes = sizes,
       .strides = {row_bytes, row_bytes, in_bytes(rows.head_stride), in_bytes(rows.batch_stride)},
       .box_columns = static_cast<std::uint32_t>(
           device::panel_columns(device::element_of(maker.problem), maker.d_head)),
       .box_rows = static_cast<std::uint32_t>(box_rows)},
      maker.reader);
}

std::array<uint64_t, 5> sizes_of_map(const Problem& problem, uint64_t dim, uint64_t seq,
                                     uint64_t heads) {
  return {dim, seq, problem.ragged() ? seq : 1, heads,
          problem.packed() ? 1 : uint64_t(problem.batch)};
}

}  // namespace

bool suits_tma(const Rows<const void>& rows) {
  return uint64_t(rows.batch_stride | rows.row_stride | rows.head_stride) < kStrideLimit;
}

bool suits_hopper(const Problem& problem) {
  return suits_tma(problem.q) && suits_tma(problem.k) && suits_tma(problem.v);
}

void MapMaker::like_q(device::TensorMap& map, const Rows<const void>& rows, std::int64_t dim,
                      int box_rows) const {
  describe(map, *this, rows, sizes_of_map(problem, dim, problem.seq_q, problem.heads), box_rows);
}

void MapMaker::like_k(device::TensorMap& map, const Rows<const void>& rows, std::int64_t dim,
                      int box_rows) const {
  if (problem.paged()) box_rows = device::kPageRun;
  const device::Range visible =
      problem.ragged() ? device::Range{0, static_cast<int>(problem.seq_k)}
                       : whole_sequence(problem).visible<with_any_window(device::Variant{})>();
  if (visible.begin == visible.end) return like_q(map, problem.q, problem.dim, box_rows);
  std::array sizes = sizes_of_map(problem, dim, problem.seq_k, problem.kv_heads);
  if (problem.paged()) {
    sizes = {sizes[0], uint64_t(problem.cache.page_size), 1, sizes[3],
             uint64_t(problem.cache.pages)};
  } else if (!problem.ragged()) {  // rows count from the first visible key, and end with the last
    sizes[1] = visible.end - visible.begin;
    sizes[2] = visible.begin + 1;
  }
  describe(map, *this, rows, sizes, box_rows);
}

}  // namespace tileattn::cuda
