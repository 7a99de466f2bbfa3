// Reading and writing the operands whose dtype and strides are known only at run time.
#pragma once

#include <cstring>
#include <type_traits>

#include "core/problem.hpp"
#include "cpu/simd/elements.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// load(), of elements that lie `stride` apart.
template <class Element>
Floats gather(const Element* from, Index stride, Index left) {
  if (stride == 1) [[likely]] {
    return load(from, left);
  }
  Array<Element, kLanes> gathered{};
  for (Index i = 0; i < min<Index>(left, kLanes); ++i) gathered[i] = from[i * stride];
  return load(&gathered[0], kLanes);
}

/// store(), to elements that lie `stride` apart.
template <class Element>
void scatter(Floats values, Element* to, Index stride, Index left) {
  if (stride == 1) [[likely]] {
    return store(values, to, left);
  }
  Array<Element, kLanes> narrowed;
  store(values, &narrowed[0], kLanes);
  for (Index i = 0; i < min<Index>(left, kLanes); ++i) to[i * stride] = narrowed[i];
}

/// Calls `visit` with an element of a floating-point dtype, whose type is all that matters.
template <class Visit>
void with_element(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::fp16:
      return visit(Fp16{});
    case DType::bf16:
      return visit(Bf16{});
    default:
      return visit(Fp32{});
  }
}

/// Asks for the cache lines of `bytes` bytes from `offset` on, to be written unless const.
/// Interleaved heads put rows too far apart for the hardware's prefetcher, and their misses would
/// come one by one. It is always inlined, or GCC would drop the call as one without effect.
template <class T>
[[gnu::always_inline]] inline void prefetch(T* data, Index offset, Index bytes) {
  constexpr Index kLineBytes = 64;
  constexpr int kWrites = std::is_const_v<T> ? 0 : 1;
  const char* const first = reinterpret_cast<const char*>(data) + offset;
  for (Index i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(first + i, kWrites);
  __builtin_prefetch(first + bytes - 1, kWrites);  // they need not start at a cache line
}

/// prefetch(), of the `width` elements that start `offset` into a tensor.
template <class Void>
[[gnu::always_inline]] inline void prefetch_row(Void* tensor, DType dtype, Index offset,
                                                Index width) {
  const Index size = dtype == DType::fp32 ? sizeof(Fp32) : sizeof(Bf16);
  prefetch(tensor, offset * size, width * size);
}

/// Reads the `width` elements that start `offset` into a tensor. Zeros fill the last vector.
[[gnu::noinline]] inline void load_row(const void* tensor, DType dtype, Index offset, Index width,
                                       Floats* row) {
  with_element(dtype, [&]<class Element>(Element /*tag*/) {
    const auto* from = static_cast<const Element*>(tensor) + offset;
    for (Index i = 0; i < width; i += kLanes) *row++ = load(from + i, width - i);
  });
}

/// Writes `width` numbers, each times `factor`, from `offset` elements into a tensor on.
[[gnu::noinline]] inline void store_row(const float* row, float factor, Index width, void* tensor,
                                        DType dtype, Index offset) {
  with_element(dtype, [&]<class Element>(Element /*tag*/) {
    const auto* from = reinterpret_cast<const Fp32*>(row);
    auto* to = static_cast<Element*>(tensor) + offset;
    for (Index i = 0; i < width; i += kLanes) {
      store(load(from + i, width - i) * factor, to + i, width - i);
    }
  });
}

inline void zero_row(Index width, void* tensor, DType dtype, Index offset) {
  with_element(dtype, [&]<class Element>(Element /*tag*/) {
    std::memset(static_cast<Element*>(tensor) + offset, 0, width * sizeof(Element));
  });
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

/// The same where `key` counts the entries of a list of `chosen` keys, unless that is null.
inline Floats load_along_keys(const Strided& tensor, Index row_offset, const Index* chosen,
                              Index key, Index left) {
  if (chosen == nullptr) [[likely]] {
    return load_along_keys(tensor, row_offset, key, left);
  }
  Floats values{};
  for (int i = 0; i < min<Index>(left, kLanes); ++i)
    values[i] = load_along_keys(tensor, row_offset, chosen[key + i], 1)[0];
  return values;
}

}  // namespace tileattn::cpu::TILEATTN_ISA
