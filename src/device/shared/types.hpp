// Numbers and ranges for host and device alike. NVRTC has no standard headers.
#pragma once

namespace tileattn::device {

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

inline constexpr int kFloatBytes = sizeof(float);

inline constexpr float kLog2e = 1.442695040888963407F;
inline constexpr float kLn2 = 0.693147180559945309F;

/// No finite number is lower, and unlike -inf it can be subtracted from that.
inline constexpr float kLowestFloat = -3.402823466e38F;

template <class T>
constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T clamp(T value, T least, T most) {
  return max_of(least, min_of(value, most));
}

template <bool kIsFirst, class First, class Second>
struct OneOf {
  using Type = First;
};
template <class First, class Second>
struct OneOf<false, First, Second> {
  using Type = Second;
};

/// Older releases of NVRTC have no __builtin_bit_cast.
template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  const union {
    From from;
    To to;
  } both{from};
  return both.to;
}

inline float as_float(u32 bits) { return bit_cast<float>(bits); }
inline u32 bits_of(float number) { return bit_cast<u32>(number); }

/// For non-negative numbers.
template <class T>
constexpr T ceil_div(T dividend, T divisor) {
  return (dividend + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T amount, T step) {
  return ceil_div(amount, step) * step;
}

/// From `begin` up to `end`; empty unless the first is lower.
struct Range {
  int begin;
  int end;

  [[nodiscard]] constexpr bool holds(int index) const { return begin <= index && index < end; }
  [[nodiscard]] constexpr bool covers(Range part) const {
    return begin <= part.begin && part.end <= end;
  }
  [[nodiscard]] constexpr bool meets(Range part) const {
    return begin < part.end && part.begin < end;
  }
  /// The same, counted from `origin`.
  [[nodiscard]] constexpr Range from(int origin) const { return {begin - origin, end - origin}; }

  friend constexpr bool operator==(const Range&, const Range&) = default;
};

/// Divides numbers below 2^31 by multiplying: a GPU has no integer division, and every thread
/// block waits for its coordinates before it can start a copy.
class Divisor {
 public:
  struct Result {
    int quotient;
    int remainder;
  };

  Divisor() = default;

  /// `value` is at least 1.
  explicit constexpr Divisor(int value) : value_(value), shift_(31) {
    while ((u64{1} << (shift_ - 31)) < static_cast<u64>(value)) ++shift_;
    multiplier_ = static_cast<u32>(ceil_div(u64{1} << shift_, static_cast<u64>(value)));
  }

  [[nodiscard]] constexpr int value() const { return value_; }

  [[nodiscard]] constexpr Result divide(int dividend) const {
    const auto quotient = static_cast<int>(u64{static_cast<u32>(dividend)} * multiplier_ >> shift_);
    return {quotient, dividend - quotient * value_};
  }

 private:
  int value_;
  u32 multiplier_;
  u32 shift_;
};

}  // namespace tileattn::device
