// Reading the operands whose dtype and strides are known only at run time.
#pragma once

#include "core/problem.hpp"
#include "cpu/simd/elements.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

template <class Element>
Floats gather(const Element* from, Index stride, Index left) {
  if (stride == 1) [[likely]] {
    return load(from, left);
  }
  Array<Element, kLanes> gathered{};
  for (Index i = 0; i < min<Index>(left, kLanes); ++i) gathered[i] = from[i * stride];
  return load(&gathered[0], kLanes);
}

/// Like load(), from `key` on in the row that starts `row_offset` elements into the tensor.
inline Floats load_along_keys(const Strided& tensor, Index row_offset, Index key, Index left) {
  const auto as = [&]<class Element>(Element /*tag*/) {
    const auto* row = static_cast<const Element*>(tensor.data) + row_offset;
    return gather(row + key * tensor.key_stride, tensor.key_stride, left);
  };
  switch (tensor.dtype) {
    case DType::boolean:
      return as(Boolean{});
    case DType::fp16:
      return as(Fp16{});
    case DType::bf16:
      return as(Bf16{});
    default:
      return as(Fp32{});
  }
}

}  // namespace tileattn::cpu::TILEATTN_ISA
