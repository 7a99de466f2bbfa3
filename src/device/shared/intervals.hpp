// The operations of a mask function on intervals. The result holds every value that the operands'
// values can give, so a block whose mask is one value needs no look at its scores.
#pragma once

#include "device/shared/operations.hpp"

namespace tileattn::device::ops {

/// Both ends belong to it. Of booleans, `low` is "always" and `high` is "sometimes".
template <class T>
struct Interval {
  /// Of floats, it also has the infinities and NaN.
  static Interval everything() { return {kLowest<T>, kHighest<T>}; }

  static Interval between(T a, T b) {
    if constexpr (kIsFloat<T>) {
      if (!(fabsf(a) < kHighest<T> && fabsf(b) < kHighest<T>)) return everything();
    }
    return {min_of(a, b), max_of(a, b)};
  }
  static Interval of(T value) { return between(value, value); }

  [[nodiscard]] Interval joined(Interval other) const {
    return {min_of(low, other.low), max_of(high, other.high)};
  }
  [[nodiscard]] bool is_point() const { return low == high; }
  [[nodiscard]] bool has_zero() const { return clamp(T{}, low, high) == T{}; }
  [[nodiscard]] bool may_be_nan() const { return kIsFloat<T> && low == kLowest<T>; }
  [[nodiscard]] float magnitude() const {
    return max_of(fabsf(static_cast<float>(low)), fabsf(static_cast<float>(high)));
  }

  T low;
  T high;
};

using Verdict = Interval<bool>;
using Floats = Interval<float>;

inline constexpr Verdict kUndecided{false, true};

/// For an f that is monotonic in each operand. Of integers, no result exceeds `magnitude`.
template <class T, class F>
Interval<T> at_corners(Interval<T> a, Interval<T> b, F f, float magnitude = 0) {
  if (a.is_point() && b.is_point()) return Interval<T>::of(f(a.low, b.low));
  const bool may_wrap = !kIsFloat<T> && magnitude > 0.99F * static_cast<float>(kHighest<T>);
  if (may_wrap || a.may_be_nan() || b.may_be_nan()) return Interval<T>::everything();
  return Interval<T>::between(f(a.low, b.low), f(a.low, b.high))
      .joined(Interval<T>::between(f(a.high, b.low), f(a.high, b.high)));
}

/// For an f that is monotonic but for its last bits.
template <class F>
Floats at_ends(Floats x, F f) {
  const Floats ends = Floats::between(f(x.low), f(x.high));
  const auto slack = [](float end) { return 2e-6F * fabsf(end) + 1e-37F; };
  if (x.may_be_nan() || ends.may_be_nan()) return Floats::everything();
  return Floats::between(ends.low - slack(ends.low), ends.high + slack(ends.high));
}

template <class To, class From>
Interval<To> cast(Interval<From> x) {
  if (x.may_be_nan()) return Interval<To>::everything();
  if constexpr (kIsBool<To>) {
    return {!x.has_zero(), x.low != 0 || x.high != 0};
  } else if constexpr (sizeof(To) < sizeof(From) && !kIsFloat<To>) {
    if (x.low < kLowest<To> || x.high > kHighest<To>) return Interval<To>::everything();
  }
  return {cast<To>(x.low), cast<To>(x.high)};
}

template <class T>
Interval<T> add(Interval<T> a, Interval<T> b) {
  return at_corners(a, b, [](T x, T y) { return add(x, y); }, a.magnitude() + b.magnitude());
}
template <class T>
Interval<T> subtract(Interval<T> a, Interval<T> b) {
  return at_corners(a, b, [](T x, T y) { return subtract(x, y); }, a.magnitude() + b.magnitude());
}
template <class T>
Interval<T> multiply(Interval<T> a, Interval<T> b) {
  return at_corners(a, b, [](T x, T y) { return multiply(x, y); }, a.magnitude() * b.magnitude());
}
template <class T>
Interval<T> minimum(Interval<T> a, Interval<T> b) {
  return at_corners(a, b, [](T x, T y) { return minimum(x, y); });
}
template <class T>
Interval<T> maximum(Interval<T> a, Interval<T> b) {
  return at_corners(a, b, [](T x, T y) { return maximum(x, y); });
}
template <class T>
Interval<T> negate(Interval<T> x) {
  return subtract(Interval<T>::of(0), x);
}
template <class T>
Interval<T> abs(Interval<T> x) {
  if (x.low == kLowest<T>) return Interval<T>::everything();
  const Interval<T> ends = Interval<T>::between(abs(x.low), abs(x.high));
  return {x.has_zero() ? 0 : ends.low, ends.high};
}
template <class T>
Interval<T> invert(Interval<T> x) {
  return {invert(x.high), invert(x.low)};
}

inline Floats floor(Floats x) { return Floats::between(floor(x.low), floor(x.high)); }
inline Floats ceil(Floats x) { return Floats::between(ceil(x.low), ceil(x.high)); }
inline Floats exp(Floats x) {
  return at_ends(x, [](float end) { return exp(end); });
}
inline Floats exp2(Floats x) {
  return at_ends(x, [](float end) { return exp2(end); });
}
inline Floats log(Floats x) {
  return at_ends(x, [](float end) { return log(end); });
}
inline Floats log2(Floats x) {
  return at_ends(x, [](float end) { return log2(end); });
}
inline Floats sqrt(Floats x) { return Floats::between(sqrt(x.low), sqrt(x.high)); }
inline Floats tanh(Floats x) {
  return at_ends(x, [](float end) { return tanh(end); });
}
inline Floats sigmoid(Floats x) {
  return at_ends(x, [](float end) { return sigmoid(end); });
}
inline Floats erf(Floats x) {
  return at_ends(x, [](float end) { return erf(end); });
}
inline Floats sin(Floats x) { return x.may_be_nan() ? x : Floats{-1.00001F, 1.00001F}; }
inline Floats cos(Floats x) { return sin(x); }

inline Floats divide(Floats a, Floats b) {
  if (b.has_zero()) return Floats::everything();
  return at_corners(a, b, [](float x, float y) { return divide(x, y); });
}

/// For an f that follows no order.
template <class T, class F>
Interval<T> if_points(Interval<T> a, Interval<T> b, F f, Interval<T> otherwise) {
  return a.is_point() && b.is_point() ? Interval<T>::of(f(a.low, b.low)) : otherwise;
}

template <class T>
Interval<T> power(Interval<T> a, Interval<T> b) {
  return if_points(a, b, [](T x, T y) { return power(x, y); }, Interval<T>::everything());
}

template <class T>
Interval<T> floor_divide(Interval<T> a, Interval<T> b) {
  constexpr float kExactQuotients = 1 << 20;
  if (b.has_zero()) return Interval<T>::everything();
  const auto quotients =
      at_corners(a, b, [](T x, T y) { return floor_divide(x, y); }, b.low < 0 ? a.magnitude() : 0);
  return kIsFloat<T> && quotients.magnitude() > kExactQuotients ? Interval<T>::everything()
                                                                : quotients;
}

template <class T>
Interval<T> remainder(Interval<T> a, Interval<T> b) {
  if (b.is_point() && floor_divide(a, b).is_point())
    return Interval<T>::between(remainder(a.low, b.low), remainder(a.high, b.low));
  if (a.may_be_nan() || b.has_zero()) return Interval<T>::everything();
  constexpr T kStep = kIsFloat<T> ? 0 : 1;
  return b.low > 0 ? Interval<T>{0, b.high - kStep} : Interval<T>{b.low + kStep, 0};
}

inline Interval<int> floor_divide(Interval<int> a, const Divisor& b) {
  return {floor_divide(a.low, b), floor_divide(a.high, b)};
}
inline Interval<int> remainder(Interval<int> a, const Divisor& b) {
  if (!floor_divide(a, b).is_point()) return {0, b.value() - 1};
  return {remainder(a.low, b), remainder(a.high, b)};
}

template <class T>
Interval<T> bit_and(Interval<T> a, Interval<T> b) {
  const T most = min_of(a.low < 0 ? kHighest<T> : a.high, b.low < 0 ? kHighest<T> : b.high);
  return if_points(
      a, b, [](T x, T y) { return bit_and(x, y); },
      a.low < 0 && b.low < 0 ? Interval<T>::everything() : Interval<T>{0, most});
}

/// Holds a | b and a ^ b.
template <class T>
Interval<T> up_to_sum(Interval<T> a, Interval<T> b) {
  const T sum = add(a.high, b.high);
  return min_of(min_of(a.low, b.low), sum) < 0 ? Interval<T>::everything() : Interval<T>{0, sum};
}
template <class T>
Interval<T> bit_or(Interval<T> a, Interval<T> b) {
  return if_points(a, b, [](T x, T y) { return bit_or(x, y); }, up_to_sum(a, b));
}
template <class T>
Interval<T> bit_xor(Interval<T> a, Interval<T> b) {
  return if_points(a, b, [](T x, T y) { return bit_xor(x, y); }, up_to_sum(a, b));
}
inline Verdict bit_and(Verdict a, Verdict b) { return {a.low && b.low, a.high && b.high}; }
inline Verdict bit_or(Verdict a, Verdict b) { return {a.low || b.low, a.high || b.high}; }
inline Verdict bit_xor(Verdict a, Verdict b) {
  return a.is_point() && b.is_point() ? Verdict::of(a.low != b.low) : kUndecided;
}

template <class T>
Interval<T> shift_left(Interval<T> a, Interval<T> b) {
  if (b.low < 0 || !is_within_bits(b.high)) return Interval<T>::everything();
  const float magnitude = a.magnitude() * static_cast<float>(u64{1} << b.high);
  return at_corners(a, b, [](T x, T y) { return shift_left(x, y); }, magnitude);
}
template <class T>
Interval<T> shift_right(Interval<T> a, Interval<T> b) {
  if (b.low < 0) return Interval<T>::everything();
  return at_corners(a, b, [](T x, T y) { return shift_right(x, y); });
}

template <class T>
Verdict less(Interval<T> a, Interval<T> b) {
  return a.may_be_nan() || b.may_be_nan() ? kUndecided : Verdict{a.high < b.low, a.low < b.high};
}
template <class T>
Verdict less_equal(Interval<T> a, Interval<T> b) {
  return invert(less(b, a));
}
template <class T>
Verdict equal(Interval<T> a, Interval<T> b) {
  return bit_and(less_equal(a, b), less_equal(b, a));
}
template <class T>
Interval<T> where(Verdict condition, Interval<T> a, Interval<T> b) {
  return condition.low ? a : condition.high ? a.joined(b) : b;
}

/// The entries that the indices of a load may name on an axis of that `size`.
template <class T>
Range entries_of(Interval<T> index, int size) {
  if (index.low < 0 && index.high >= 0) return {0, size};
  return {entry_of(index.low, size), entry_of(index.high, size) + 1};
}

}  // namespace tileattn::device::ops
