// Checks of views, and checked views as a Problem holds them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/problem.hpp"
#include "core/refusal.hpp"
#include "tileattn/view.hpp"

namespace tileattn {

inline bool on_gpu(const ConstView& view) { return view.device.kind == Device::Kind::cuda; }

/// e4m3 does not count, because it is only ever an input.
constexpr bool is_floating_point(DType dtype) {
  return dtype == DType::fp16 || dtype == DType::bf16 || dtype == DType::fp32;
}

/// Axes of size 1 get stride 0, so that whatever stride they came with cannot matter.
inline std::int64_t stride_of(const ConstView& view, int axis) {
  return view.shape[axis] > 1 ? view.strides[axis] : 0;
}

/// Refuses a view that cannot describe any memory.
void check_well_formed(Argument name, const ConstView& view);

/// check_well_formed(), for a view that must have `rank` axes, which messages call `axes`.
void check_view(Argument name, const ConstView& view, int rank, std::string_view axes);

void check_shape(Argument name, const ConstView& view, const Axes& shape);

void check_dtype(Argument name, const ConstView& view, DType dtype);

/// Refuses all but int32 and int64.
void check_index_dtype(Argument name, const ConstView& view);

/// `owner` names the tensor that is on `device`.
void check_same_device(Argument name, const ConstView& view, Device device, Argument owner = "q");

/// Refuses a view whose device or dtype differs from that of `other`.
void check_alike(Argument name, const ConstView& view, Argument other_name, const ConstView& other);

/// Whether the view's data lies on a multiple of its element's size.
bool is_aligned(const ConstView& view);

void require_aligned(Argument name, const ConstView& view);

/// Refuses a view that is not row-major without gaps.
void require_contiguous(Argument name, const ConstView& view);

/// The first `bytes` of a caller's raw memory, to check for overlaps. Refuses memory that is too
/// small or misaligned. `sizer` names the function that tells how much is needed.
ConstView used_memory(Argument name, std::span<std::byte> memory, std::size_t bytes,
                      std::string_view sizer);

/// Whether the kernels of the view's device can use it in place as q, k, v or out.
/// If not, a fresh contiguous copy will do, on a GPU with dim padded to a multiple of 16 bytes.
bool is_addressable(const ConstView& view);

/// Throws unless is_addressable(view), and says why.
void require_addressable(Argument name, const ConstView& view);

struct ByteRange {
  std::int64_t first;
  std::int64_t last;
};

/// The lowest and highest address of a view that is not empty.
ByteRange byte_range(const ConstView& view);

/// Whether they share memory. The answer is exact for every ordinary layout, such as slices of one
/// fused tensor; a layout too tangled to decide quickly counts as overlapping.
bool overlap(const ConstView& first, const ConstView& second);

/// Whether two different indices name the same element.
bool overlaps_itself(const ConstView& view);

/// Throws if two elements of `view`, which is to be written, share memory.
void check_apart_from_itself(Argument name, const ConstView& view);

/// Throws if `view`, which is to be written, shares memory with `other`.
void check_apart(Argument name, const ConstView& view, Argument other_name, const ConstView& other);

/// Takes (batch, seq, heads, dim) or, packed, the last three.
template <class Void>
Rows<Void> rows_of(const BasicView<Void>& view) {
  if (view.shape.rank() == 3) return {view.data, 0, stride_of(view, 0), stride_of(view, 1)};
  return {view.data, stride_of(view, 0), stride_of(view, 1), stride_of(view, 2)};
}

/// Takes (batch, heads, seq) or, packed, the last two.
template <class Float, class Void>
Rows<Float> lse_rows(const BasicView<Void>& lse) {
  const int rank = lse.shape.rank();
  return {.data = static_cast<Float*>(lse.data),
          .batch_stride = rank == 3 ? stride_of(lse, 0) : 0,
          .row_stride = stride_of(lse, rank - 1),
          .head_stride = stride_of(lse, rank - 2)};
}

}  // namespace tileattn
