#include "runtime/tensor_map.hpp"

#include <bit>
#include <cstddef>
#include <cstring>

#include "runtime/driver.hpp"

namespace tileattn::runtime {
namespace {

struct TensorMapDriver {
  const SharedLibrary& library;

  TILEATTN_IMPORT(cuTensorMapEncodeTiled);
};

CUtensorMap ask_driver(const BoxedTensor& tensor) {
  const auto& cuda = imported<TensorMapDriver>();
  const std::array<cuuint32_t, 5> box{tensor.box_columns, tensor.box_rows, 1, tensor.box_heads, 1};
  constexpr std::array<cuuint32_t, 5> kEveryElement{1, 1, 1, 1, 1};
  CUtensorMap encoded;
  driver().check(
      cuda.cuTensorMapEncodeTiled(
          &encoded, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, const_cast<void*>(tensor.data),
          tensor.sizes.data(), tensor.strides.data(), box.data(), kEveryElement.data(),
          CU_TENSOR_MAP_INTERLEAVE_NONE,
          tensor.box_columns == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describe a tensor for TMA");
  return encoded;
}

struct Remembered {
  BoxedTensor tensor;
  std::array<std::byte, sizeof(CUtensorMap)> map;
};

/// A caching allocator hands a model's loop the same few addresses over and over.
Remembered& slot_for(const BoxedTensor& tensor) {
  constexpr int kSlotBits = 8;
  constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  thread_local std::array<Remembered, 1 << kSlotBits> slots{};
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  return slots[(address + tensor.box_rows) * kGoldenRatio >> (64 - kSlotBits)];
}

}  // namespace

void encode_tensor_map(void* map, const BoxedTensor& tensor) {
  Remembered& slot = slot_for(tensor);
  if (slot.tensor != tensor) {
    slot.map = std::bit_cast<decltype(slot.map)>(ask_driver(tensor));
    slot.tensor = tensor;
  }
  std::memcpy(map, slot.map.data(), slot.map.size());
}

}  // namespace tileattn::runtime
