// Checks of views. Each refusal is an Error that names the argument.
#pragma once

#include <cstdint>
#include <string_view>

#include "tileattn/view.hpp"

namespace tileattn {

inline bool on_gpu(const ConstView& view) { return view.device.kind == Device::Kind::cuda; }

/// Axes of size 1 get stride 0, so that whatever stride they came with cannot matter.
inline std::int64_t stride_of(const ConstView& view, int axis) {
  return view.shape[axis] > 1 ? view.strides[axis] : 0;
}

/// Refuses a view that cannot describe any memory.
void check_well_formed(std::string_view name, const ConstView& view);

/// check_well_formed(), for a view that must have `rank` axes, which messages call `axes`.
void check_view(std::string_view name, const ConstView& view, int rank, std::string_view axes);

/// `owner` names the tensor that is on `device`.
void check_same_device(std::string_view name, const ConstView& view, Device device,
                       std::string_view owner = "q");

/// Whether the view's data lies on a multiple of its element's size.
bool is_aligned(const ConstView& view);

void require_aligned(std::string_view name, const ConstView& view);

void require_aligned_workspace(const void* workspace);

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
