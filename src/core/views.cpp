#include "core/views.hpp"

#include <algorithm>
#include <cmath>

#include "core/describe.hpp"

namespace tileattn {
namespace {

constexpr std::int64_t kGpuRowAlignment = 16;
constexpr std::size_t kWorkspaceAlignment = 16;
// Far above any real memory, and low enough that sums of byte offsets cannot overflow.
constexpr double kLargestExtent = 0x1p56;

/// Why the kernels cannot use the view in place, or null if they can.
const char* addressing_fault(const ConstView& view) {
  const int last = view.shape.rank() - 1;
  const bool is_fp8 = view.dtype == DType::e4m3;
  // Even without any keys, because q and out share their head dims.
  if (is_fp8 && on_gpu(view) && last >= 0 && view.shape[last] % kGpuRowAlignment != 0) {
    return "on a GPU the head dim of an e4m3 tensor must be a multiple of 16";
  }
  if (view.empty()) return nullptr;
  if (last < 0) return "it must have a head dim";
  if (view.shape[last] > 1 && view.strides[last] != 1) return "its last axis must have stride 1";
  if (!is_aligned(view)) return "its data must be aligned to its element type";
  if (!on_gpu(view)) return nullptr;

  const std::int64_t elements = is_fp8 ? kGpuRowAlignment : kGpuRowAlignment / 2;
  if (view.shape[last] % elements != 0) return "on a GPU its head dim must be a multiple of 8";
  if (reinterpret_cast<std::uintptr_t>(view.data) % kGpuRowAlignment != 0) {
    return "on a GPU its data must be aligned to 16 bytes";
  }
  for (int axis = 0; axis < last; ++axis) {
    if (stride_of(view, axis) % elements != 0) {
      return is_fp8 ? "on a GPU its strides must be multiples of 16 elements"
                    : "on a GPU its strides must be multiples of 8 elements";
    }
  }
  return nullptr;
}

}  // namespace

void check_well_formed(Argument name, const ConstView& view) {
  const int rank = view.shape.rank();
  if (view.strides.rank() != rank) {
    refuse(name, " has shape ", view.shape, ", which its strides ", view.strides, " do not match");
  }
  double elements = 1;
  double extent = 0;
  for (int axis = 0; axis < rank; ++axis) {
    if (view.shape[axis] < 0) refuse(name, " has a negative size: ", view.shape);
    const auto size = static_cast<double>(view.shape[axis]);
    elements *= size;
    extent += std::abs(static_cast<double>(view.strides[axis])) * (size - 1);
  }
  if (elements == 0) return;
  if (view.data == nullptr && view.shape.rank() == 0) refuse(name, " is not set");
  if (view.data == nullptr) refuse(name, " has shape ", view.shape, ", but its data is null");
  if (std::max(elements, extent) > kLargestExtent) {
    refuse(name, " with shape ", view.shape, " and strides ", view.strides,
           " spans more than 2^56 elements");
  }
}

void check_view(Argument name, const ConstView& view, int rank, std::string_view axes) {
  if (view.shape.rank() != rank) {
    refuse(name, " must have the ", rank, rank == 1 ? " axis " : " axes ", axes,
           ", but its shape is ", view.shape);
  }
  check_well_formed(name, view);
}

void check_shape(Argument name, const ConstView& view, const Axes& shape) {
  if (view.shape != shape) refuse(name, " has shape ", view.shape, ", but it must be ", shape);
}

void check_dtype(Argument name, const ConstView& view, DType dtype) {
  if (view.dtype != dtype) refuse_type(name, " has dtype ", view.dtype, ", but it must be ", dtype);
}

void check_index_dtype(Argument name, const ConstView& view) {
  if (view.dtype != DType::int32 && view.dtype != DType::int64) {
    refuse_type(name, " has dtype ", view.dtype, ", but it must be int32 or int64");
  }
}

void check_same_device(Argument name, const ConstView& view, Device device, Argument owner) {
  if (view.device != device) {
    refuse(name, " is on ", view.device, ", but ", owner, " is on ", device,
           "; they must share a device");
  }
}

void check_alike(Argument name, const ConstView& view, Argument other_name,
                 const ConstView& other) {
  check_same_device(name, view, other.device, other_name);
  if (view.dtype != other.dtype) {
    refuse_type(name, " has dtype ", view.dtype, ", but ", other_name, " has ", other.dtype,
                "; they must be equal");
  }
}

bool is_aligned(const ConstView& view) {
  const auto low_bits = static_cast<std::uintptr_t>(size_of(view.dtype) - 1);
  return (reinterpret_cast<std::uintptr_t>(view.data) & low_bits) == 0 || view.empty();
}

void require_aligned(Argument name, const ConstView& view) {
  if (!is_aligned(view)) {
    refuse(name, " is at ", view.data, ", but it must be aligned to ", size_of(view.dtype),
           " bytes");
  }
}

void require_contiguous(Argument name, const ConstView& view) {
  const ConstView dense = ConstView::contiguous(view.data, view.dtype, view.shape);
  for (int axis = 0; axis < view.shape.rank() && !view.empty(); ++axis) {
    if (stride_of(view, axis) != stride_of(dense, axis))
      refuse(name, " has strides ", view.strides, ", but it must be contiguous");
  }
}

ConstView used_memory(Argument name, std::span<std::byte> memory, std::size_t bytes,
                      std::string_view sizer) {
  if (memory.size() < bytes) {
    refuse(name, " has ", memory.size(), " bytes, but this call needs ", bytes, "; see ", sizer);
  }
  const auto used =
      ConstView::contiguous(memory.data(), DType::boolean, {static_cast<std::int64_t>(bytes)});
  if (used.data == nullptr) refuse(name, " has ", memory.size(), " bytes, but its data is null");
  if (reinterpret_cast<std::uintptr_t>(used.data) % kWorkspaceAlignment != 0) {
    refuse(name, " is at ", used.data, ", but it must be aligned to ", kWorkspaceAlignment,
           " bytes");
  }
  return used;
}

bool is_addressable(const ConstView& view) { return addressing_fault(view) == nullptr; }

void require_addressable(Argument name, const ConstView& view) {
  if (const char* fault = addressing_fault(view)) {
    refuse(name, " with shape ", view.shape, " and strides ", view.strides,
           " cannot be used in place: ", fault);
  }
}

void check_apart_from_itself(Argument name, const ConstView& view) {
  if (overlaps_itself(view)) {
    refuse(name, " has shape ", view.shape, " and strides ", view.strides,
           ", so its elements overlap each other");
  }
}

void check_apart(Argument name, const ConstView& view, Argument other_name,
                 const ConstView& other) {
  if (overlap(view, other)) {
    refuse(name, " overlaps ", other_name, " in memory; give it memory of its own");
  }
}

}  // namespace tileattn
