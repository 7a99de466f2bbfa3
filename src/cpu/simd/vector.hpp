// The vector types of the instruction set being compiled, and what the language lacks on them.
//
// The attention kernels are built once per instruction set, into the namespace TILEATTN_ISA. They
// call no inline function from outside that namespace, not even std::min: the linker keeps one copy
// of such a function for the whole program, and might keep the one with AVX-512 in it.
#pragma once

#ifdef __AVX512DQ__
#include <immintrin.h>
#endif

#include <cstdint>
#include <numbers>
#include <utility>

namespace tileattn::cpu::TILEATTN_ISA {

// A GEMM keeps kBlockRows × kBlockVectors sums in registers, and needs a few more for operands.
#if defined(TILEATTN_AMX)
inline constexpr int kLanes = 16;
inline constexpr int kBlockRows = 16;
inline constexpr int kBlockVectors = 2;
#elif defined(__AVX512F__)
inline constexpr int kLanes = 16;
inline constexpr int kBlockRows = 8;
inline constexpr int kBlockVectors = 3;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
inline constexpr int kBlockRows = 4;
inline constexpr int kBlockVectors = 3;
#elif defined(TILEATTN_NEON)
inline constexpr int kLanes = 4;
inline constexpr int kBlockRows = 4;
inline constexpr int kBlockVectors = 4;
#else
inline constexpr int kLanes = 4;
inline constexpr int kBlockRows = 2;
inline constexpr int kBlockVectors = 4;
#endif

using Index = std::int64_t;
using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Doubles [[gnu::vector_size(8 * kLanes)]] = double;
using Ints [[gnu::vector_size(4 * kLanes)]] = std::int32_t;
using Words [[gnu::vector_size(4 * kLanes)]] = std::uint32_t;
using HalfWords [[gnu::vector_size(2 * kLanes)]] = std::uint16_t;
using Bytes [[gnu::vector_size(kLanes)]] = std::uint8_t;

/// The query rows that advance together.
inline constexpr Index kPanelRows = kBlockVectors * kLanes;

inline constexpr float kInfinity = __builtin_inff();

/// Stands in for std::array, whose members are inline functions.
template <class T, int kSize>
struct Array {
  T items[kSize];

  constexpr T& operator[](Index i) { return items[i]; }
  constexpr const T& operator[](Index i) const { return items[i]; }
};

/// Stands in for std::vector. Its items are uninitialised.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index size) : items_(new T[size]) {}
  ~Buffer() { delete[] items_; }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  T& operator[](Index i) { return items_[i]; }
  const T& operator[](Index i) const { return items_[i]; }

 private:
  T* items_;
};

/// kLanes vectors.
using Square = Array<Floats, kLanes>;

template <class To, class From>
To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
T max(T a, T b) {
  return a > b ? a : b;
}

inline Index clamp(Index x, Index low, Index high) { return min(max(x, low), high); }

constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

inline Floats broadcast(float x) { return x - Floats{}; }

inline Floats abs(Floats x) { return bit_cast<Floats>(bit_cast<Words>(x) & 0x7fffffff); }

/// 2^x for x <= 0, good to about one last place, exactly 1 at 0, and NaN for NaN.
/// Results too small to matter become 0, long before they or their products are slow subnormals.
inline Floats exp2(Floats x) {
  constexpr float kNegligible = -96;
  // A minimax fit of (2^f - 1) / f on [-0.5, 0.5], highest power first.
  constexpr Array<float, 6> kFit{
      {0.00015353362F, 0.0013398875F, 0.009618437F, 0.055503324F, 0.24022648F, 0.6931472F}};
  const auto of_fraction = [&](Floats fraction) {
    Floats fit = broadcast(kFit[0]);
#pragma GCC unroll 5
    for (int i = 1; i < 6; ++i) fit = fit * fraction + kFit[i];
    return fit * fraction + 1;
  };

#ifdef __AVX512DQ__
  constexpr int kToNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  const Floats fraction = _mm512_reduce_ps(x, kToNearest);
  const __mmask16 matters = _mm512_cmp_ps_mask(x, broadcast(kNegligible), _CMP_NLT_UQ);
  // A plain subtraction could be fused with the product that made x, and then not be whole.
  const Floats whole = _mm512_maskz_sub_round_ps(matters, x, fraction, kToNearest);
  return _mm512_maskz_scalef_ps(matters, of_fraction(fraction), whole);
#else
  // Adding this rounds to a whole number, and leaves it in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Floats rounded = x + kRounder;
  const Floats power =
      of_fraction(x - (rounded - kRounder)) * bit_cast<Floats>(bit_cast<Words>(rounded) << 23);
  return x < kNegligible ? Floats{} : power;
#endif
}

/// Good to a few last places even near 0, where a large softcap puts every score.
inline Floats tanh(Floats x) {
  constexpr auto kToExponent = static_cast<float>(-2 * std::numbers::log2e);
  const Floats decay = exp2(abs(x) * kToExponent);
  const Floats square = x * x;
  // There 1 - decay would cancel, so Lambert's continued fraction takes over.
  const Ints small = square < 0.25F;
  const Floats above = small ? x * (10 * square + 105) : x < 0 ? decay - 1 : 1 - decay;
  const Floats below = small ? (square + 45) * square + 105 : 1 + decay;
  return above / below;
}

/// 0, 1, 2, ...
inline Ints lane_numbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...> /*lanes*/) {
    return Ints{kLane...};
  }(std::make_integer_sequence<int, kLanes>{});
}

inline float max_of_lanes(Floats x) {
  float largest = x[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = max(x[lane], largest);
  return largest;
}

template <class Vector>
auto sum_of_lanes(const Vector& x) {
  auto sum = x[0];
  for (int lane = 1; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

/// a[kFirst], b[kFirst], a[kFirst + 1], b[kFirst + 1], ...
template <int kFirst, int... kLane>
Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else  // GCC 11
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

/// Each perfect shuffle rotates the bits of (row, lane) by one, so log2(kLanes) swap the two.
inline Square transposed(Square square) {
  constexpr std::make_integer_sequence<int, kLanes> kEveryLane;
  constexpr Index kHalf = kLanes / 2;
  constexpr int kShuffles = __builtin_ctz(kLanes);
#pragma GCC unroll 4
  for (int shuffle = 0; shuffle < kShuffles; ++shuffle) {
    const Square before = square;
#pragma GCC unroll 8
    for (Index i = 0; i < kHalf; ++i) {
      square[2 * i] = interleave<0>(before[i], before[i + kHalf], kEveryLane);
      square[2 * i + 1] = interleave<kHalf>(before[i], before[i + kHalf], kEveryLane);
    }
  }
  return square;
}

/// transposed(), for squares whose vectors lie a pitch apart.
[[gnu::noinline]] inline void copy_transposed(const Floats* from, Index from_pitch, Floats* to,
                                              Index to_pitch) {
  Square square;
  for (int i = 0; i < kLanes; ++i) square[i] = from[i * from_pitch];
  square = transposed(square);
  for (int i = 0; i < kLanes; ++i) to[i * to_pitch] = square[i];
}

}  // namespace tileattn::cpu::TILEATTN_ISA
