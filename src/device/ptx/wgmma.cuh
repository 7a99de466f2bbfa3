// A warpgroup's asynchronous tensor-core instructions: C (64xN) += A (64xK) B (KxN), where K
// elements are 32 bytes.
//
// Each of the four warps holds 16 rows of C, and of an A that is in registers, laid out as for mma.
// From the start of a multiplication until its wait, nothing else may touch those registers.
//
// With e4m3, a word of A holds four neighbours of a row in place of two. Each product and C are
// then cut to 13 bits below the leading bit of the largest, and so is their sum.
#pragma once

#include "device/ptx/wgmma_operands.cuh"
#include "device/shared/element.hpp"

namespace tileattn::device::ptx {

/// Must come between other uses of the registers and the first multiplication that uses them.
__forceinline__ void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__forceinline__ void commit_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all groups but the newest `kPending`.
template <int kPending>
__forceinline__ void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of the register across a fence or a wait.
__forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__forceinline__ void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// The inputs are bound as outputs too, which gives them the same numbers at every width.
#define TILEATTN_WGMMA(n, types, a_text, a_bindings, tail)              \
  if constexpr (kColumns == n) {                                        \
    asm volatile(                                                       \
        "{\n.reg .pred add;\nsetp.ne.b32 add, %5, 0;\n"                 \
        "wgmma.mma_async.sync.aligned.m64n" #n types " {" TILEATTN_C##n \
        "}, " a_text ", %4, add, 1, 1" tail ";\n}"                      \
        : a_bindings(), "+l"(b), "+r"(add), TILEATTN_BIND##n);          \
  }
#define TILEATTN_A_IN_SHARED() "+l"(a), "=r"(unused[0]), "=r"(unused[1]), "=r"(unused[2])
#define TILEATTN_A_IN_REGISTERS() "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3)
#define TILEATTN_EACH_WGMMA(a_text, a_bindings, transposes)                                       \
  if constexpr (kElement == Element::fp16) {                                                      \
    TILEATTN_EACH_WIDTH(TILEATTN_WGMMA, "k16.f32.f16.f16", a_text, a_bindings, ", " transposes)   \
  } else if constexpr (kElement == Element::bf16) {                                               \
    TILEATTN_EACH_WIDTH(TILEATTN_WGMMA, "k16.f32.bf16.bf16", a_text, a_bindings, ", " transposes) \
  } else {                                                                                        \
    TILEATTN_EACH_WIDTH(TILEATTN_WGMMA, "k32.f32.e4m3.e4m3", a_text, a_bindings, "")              \
  }

/// `a` and `b` are descriptors of tiles whose rows run along the inner axis: they hold A and Bᵀ.
/// One that lies across holds Aᵀ or B. Unless `add`, C is overwritten.
template <Element kElement, bool kAAcross = false, bool kBAcross = false, int kFragments>
__forceinline__ void wgmma(float (&c)[kFragments][4], u64 a, u64 b, int add) {
  constexpr int kColumns = 8 * kFragments;
  static_assert(kElement != Element::e4m3 || !kBAcross, "only 16-bit tiles can be transposed");
  static_assert(kBAcross || !kAAcross);
  [[maybe_unused]] u32 unused[3];
  if constexpr (kAAcross) {
    TILEATTN_EACH_WGMMA("%0", TILEATTN_A_IN_SHARED, "1, 1")
  } else if constexpr (kBAcross) {
    TILEATTN_EACH_WGMMA("%0", TILEATTN_A_IN_SHARED, "0, 1")
  } else {
    TILEATTN_EACH_WGMMA("%0", TILEATTN_A_IN_SHARED, "0, 0")
  }
}

/// With A in registers, and a tile that holds Bᵀ or else B.
template <Element kElement, bool kHoldsTranspose, int kFragments>
__forceinline__ void wgmma(float (&c)[kFragments][4], const u32 (&a)[4], u64 b, int add) {
  constexpr int kColumns = 8 * kFragments;
  static_assert(kElement != Element::e4m3 || kHoldsTranspose);
  u32 a0 = a[0], a1 = a[1], a2 = a[2], a3 = a[3];
  if constexpr (kHoldsTranspose) {
    TILEATTN_EACH_WGMMA("{%0, %1, %2, %3}", TILEATTN_A_IN_REGISTERS, "0")
  } else {
    TILEATTN_EACH_WGMMA("{%0, %1, %2, %3}", TILEATTN_A_IN_REGISTERS, "1")
  }
}

// ptxas puts a wait for a GEMM where it likes among the arithmetic. The next two functions hold it
// in place, by instructions that never have an effect: a `sum` of results of exp2() is never
// subnormal.

/// The next wait comes after the instruction that makes `sum`.
__forceinline__ void wait_no_sooner_than(float sum) {
  asm volatile(
      "{\n.reg .pred never;\n.reg .b32 nowhere;\nsetp.eq.f32 never, %0, 0f00000001;\n"
      "mov.b32 nowhere, 0;\n@never st.shared.f32 [nowhere], %0;\n}" ::"f"(sum)
      : "memory");
}

/// Gives `value`, but only after the wait for the GEMM that makes `result`.
__forceinline__ float after_wait_for(float result, float value, float sum) {
  asm("{\n.reg .pred never;\nsetp.eq.f32 never, %2, 0f00000001;\nselp.f32 %0, %1, %0, never;\n}"
      : "+f"(value)
      : "f"(result), "f"(sum));
  return value;
}

}  // namespace tileattn::device::ptx
