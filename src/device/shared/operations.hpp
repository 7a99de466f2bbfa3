// What the operations of mask and score functions compute, for the CPU's interpreter and the
// kernels alike. Each is named after its Op, and its operands have one type.
#pragma once

#ifndef __CUDACC_RTC__
#include <math.h>  // NOLINT(modernize-deprecated-headers): NVRTC has these names, but no std::
#endif

#include "device/shared/types.hpp"

namespace tileattn::device::ops {

template <class T>
inline constexpr bool kIsFloat = T(0.5F) != 0 && T(0.5F) != 1;
template <class T>
inline constexpr bool kIsBool = T(2) == T(1);

/// The type in which a T's arithmetic wraps round.
template <class T>
using Wrapping =
    typename OneOf<kIsFloat<T>, T, typename OneOf<sizeof(T) == 8, u64, u32>::Type>::Type;

template <class T>
inline constexpr T kHighest = static_cast<T>(~Wrapping<T>{0} >> 1);
template <>
inline constexpr bool kHighest<bool> = true;
template <>
inline constexpr float kHighest<float> = -kLowestFloat;

template <class T>
inline constexpr T kLowest = kIsFloat<T> ? -kHighest<T> : -kHighest<T> - 1;
template <>
inline constexpr bool kLowest<bool> = false;

inline bool is_nan(float x) { return x != x; }

template <class To, class From>
To cast(From x) {
  if constexpr (kIsFloat<From> && !kIsFloat<To> && !kIsBool<To>) {
    constexpr auto kEnd = -static_cast<float>(kLowest<To>);
    if (!(fabsf(x) < kEnd)) return x > 0 ? kHighest<To> : x < 0 ? kLowest<To> : 0;
  }
  return static_cast<To>(x);
}

template <class T>
T add(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
}
template <class T>
T subtract(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) - static_cast<Wrapping<T>>(b));
}
template <class T>
T multiply(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
}
template <class T>
T negate(T x) {
  return static_cast<T>(-static_cast<Wrapping<T>>(x));
}
template <class T>
T abs(T x) {
  return x < 0 ? negate(x) : x;
}
inline float abs(float x) { return fabsf(x); }
template <class T>
T invert(T x) {
  return ~x;
}
inline bool invert(bool x) { return !x; }

inline float floor(float x) { return floorf(x); }
inline float ceil(float x) { return ceilf(x); }
inline float exp(float x) { return expf(x); }
inline float exp2(float x) { return exp2f(x); }
inline float log(float x) { return logf(x); }
inline float log2(float x) { return log2f(x); }
inline float sqrt(float x) { return sqrtf(x); }
inline float tanh(float x) { return tanhf(x); }
inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
inline float erf(float x) { return erff(x); }
inline float sin(float x) { return sinf(x); }
inline float cos(float x) { return cosf(x); }
inline float divide(float a, float b) { return a / b; }
inline float power(float a, float b) { return powf(a, b); }

template <class T>
T power(T base, T exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  T result = 1;
  for (; exponent != 0; exponent /= 2, base = multiply(base, base)) {
    if (exponent % 2 != 0) result = multiply(result, base);
  }
  return result;
}

template <class T>
T remainder(T a, T b) {
  T rest = 0;
  if constexpr (kIsFloat<T>) {
    rest = fmodf(a, b);
  } else if (b != 0 && b != -1) {
    rest = a % b;
  }
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
T floor_divide(T a, T b) {
  if constexpr (kIsFloat<T>) {
    const T rest = fmodf(a, b);
    return b == 0 ? a / b : rintf((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  } else {
    if (b == 0 || b == -1) return multiply(a, b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
  }
}

inline int floor_divide(int a, const Divisor& b) {
  const int sign = a >> 31;
  return b.divide(a ^ sign).quotient ^ sign;
}
inline int remainder(int a, const Divisor& b) {
  return subtract(a, multiply(floor_divide(a, b), b.value()));
}

/// A NaN on either side gives NaN.
template <class T>
T minimum(T a, T b) {
  if constexpr (kIsFloat<T>) return is_nan(b) ? b : min_of(a, b);
  return min_of(a, b);
}
template <class T>
T maximum(T a, T b) {
  if constexpr (kIsFloat<T>) return is_nan(b) ? b : max_of(a, b);
  return max_of(a, b);
}

template <class T>
T bit_and(T a, T b) {
  return a & b;
}
template <class T>
T bit_or(T a, T b) {
  return a | b;
}
template <class T>
T bit_xor(T a, T b) {
  return a ^ b;
}

template <class T>
bool is_within_bits(T count) {
  return static_cast<Wrapping<T>>(count) < 8 * sizeof(T);
}
template <class T>
T shift_left(T a, T b) {
  return is_within_bits(b) ? static_cast<T>(static_cast<Wrapping<T>>(a) << b) : 0;
}
template <class T>
T shift_right(T a, T b) {
  return is_within_bits(b) ? a >> b : a < 0 ? -1 : 0;
}

template <class T>
bool less(T a, T b) {
  return a < b;
}
template <class T>
bool less_equal(T a, T b) {
  return a <= b;
}
template <class T>
bool equal(T a, T b) {
  return a == b;
}
template <class T>
T where(bool condition, T a, T b) {
  return condition ? a : b;
}

/// The entry that an index of a load names on an axis of that `size`, which is at least 1.
template <class T>
int entry_of(T index, int size) {
  const T counted = index < 0 ? index + size : index;
  return static_cast<int>(clamp<T>(counted, 0, size - 1));
}

}  // namespace tileattn::device::ops
