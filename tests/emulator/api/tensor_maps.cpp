#include <cuda.h>

#include <cstring>

#include "machine/tensor_map.hpp"

// The rules are the driver's, but only the kind of map that the kernels use is emulated.
// Like the driver, this does not ask what is allocated: each copy is checked instead.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* /*steps*/,
                                CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  const emulator::u32 row_bytes = swizzle == CU_TENSOR_MAP_SWIZZLE_128B  ? 128
                                  : swizzle == CU_TENSOR_MAP_SWIZZLE_64B ? 64
                                                                         : 0;
  if (type != CU_TENSOR_MAP_DATA_TYPE_UINT16 || rank != 5 || 2 * box[0] != row_bytes ||
      box[2] * box[4] != 1) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }

  emulator::TensorDescription tensor{
      static_cast<const char*>(data), {}, {}, row_bytes, box[1], box[3]};
  bool valid = reinterpret_cast<std::uintptr_t>(map) % 64 == 0 &&
               reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  for (int axis = 0; axis < 5; ++axis) {
    valid =
        valid && sizes[axis] >= 1 && sizes[axis] <= 1UL << 32 && box[axis] >= 1 && box[axis] <= 256;
    tensor.sizes[axis] = static_cast<std::int64_t>(sizes[axis]);
    if (axis == 0) continue;
    valid = valid && strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1UL << 40;
    tensor.strides[axis - 1] = static_cast<std::int64_t>(strides[axis - 1]);
  }
  if (!valid) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(map, &tensor, sizeof tensor);
  return CUDA_SUCCESS;
}
