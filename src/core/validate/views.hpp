// Checks of views. Each refusal is an Error that names the argument.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "tileattn/view.hpp"

namespace tileattn {

inline bool on_gpu(const ConstView& view) { return view.device.kind == Device::Kind::cuda; }

constexpr bool is_floating_point(DType dtype) {
  return dtype == DType::fp16 || dtype == DType::bf16 || dtype == DType::fp32;
}

/// Axes of size 1 get stride 0, so that whatever stride they came with cannot matter.
inline std::int64_t stride_of(const ConstView& view, int axis) {
  return view.shape[axis] > 1 ? view.strides[axis] : 0;
}

/// Refuses a view that cannot describe any memory.
void check_well_formed(std::string_view name, const ConstView& view);

/// check_well_formed(), for a view that must have `rank` axes, which messages call `axes`.
void check_view(std::string_view name, const ConstView& view, int rank, std::string_view axes);

void check_shape(std::string_view name, const ConstView& view, const Axes& shape);

void check_dtype(std::string_view name, const ConstView& view, DType dtype);

/// Refuses all but int32 and int64.
void check_index_dtype(std::string_view name, const ConstView& view);

/// `owner` names the tensor that is on `device`.
void check_same_device(std::string_view name, const ConstView& view, Device device,
                       std::string_view owner = "q");

/// Refuses a view whose device or dtype differs from that of `other`.
void check_alike(std::string_view name, const ConstView& view, std::string_view other_name,
                 const ConstView& other);

/// Whether the view's data lies on a multiple of its element's size.
bool is_aligned(const ConstView& view);

void require_aligned(std::string_view name, const ConstView& view);

/// The first `bytes` of a caller's raw memory, to check for overlaps. Refuses memory that is too
/// small or misaligned. `sizer` names the function that tells how much is needed.
ConstView used_memory(std::string_view name, std::span<std::byte> memory, std::size_t bytes,
                      std::string_view sizer);

/// Whether the kernels of the view's device can use it in place as q, k, v or out.
/// If not, a fresh contiguous copy will do, on a GPU with dim padded to a multiple of 8.
bool is_addressable(const ConstView& view);

/// Throws unless is_addressable(view), and says why.
void require_addressable(std::string_view name, const ConstView& view);

/// Throws if two elements of `view`, which is to be written, share memory.
void check_apart_from_itself(std::string_view name, const ConstView& view);

/// Throws if `view`, which is to be written, shares memory with `other`.
void check_apart(std::string_view name, const ConstView& view, std::string_view other_name,
                 const ConstView& other);

}  // namespace tileattn
