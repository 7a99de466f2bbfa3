#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <type_traits>

#include "tileattn/dtype.hpp"
#include "tileattn/error.hpp"

namespace tileattn {

/// Where a tensor's memory lives.
struct Device {
  enum class Kind { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  friend constexpr bool operator==(Device, Device) = default;
};

/// One number per axis: a shape, or strides counted in elements.
class Axes {
 public:
  static constexpr int kMaxRank = 4;

  constexpr Axes() = default;
  Axes(std::initializer_list<std::int64_t> values) : Axes(std::span(values)) {}
  explicit Axes(std::span<const std::int64_t> values) : rank_(static_cast<int>(values.size())) {
    if (values.size() > kMaxRank) {
      throw Error(Error::Kind::value,
                  "a view has at most 4 axes, but got " + std::to_string(values.size()));
    }
    std::ranges::copy(values, values_.begin());
  }

  [[nodiscard]] constexpr int rank() const { return rank_; }
  constexpr std::int64_t operator[](int axis) const {
    return values_[static_cast<std::size_t>(axis)];
  }
  constexpr std::int64_t& operator[](int axis) { return values_[static_cast<std::size_t>(axis)]; }
  [[nodiscard]] constexpr const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] constexpr const std::int64_t* end() const { return values_.data() + rank_; }
  friend constexpr bool operator==(const Axes&, const Axes&) = default;

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

/// A non-owning view of a strided tensor. Use it as `View` or `ConstView`.
template <class Void>
struct BasicView {
  Void* data = nullptr;
  DType dtype = DType::fp32;
  Axes shape;
  Axes strides;
  Device device = {};

  /// A view of row-major memory with no gaps.
  static BasicView contiguous(Void* data, DType dtype, Axes shape, Device device = Device::cpu()) {
    Axes strides = shape;
    std::uint64_t step = 1;  // unsigned, so that an absurd shape wraps and is rejected later
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
      strides[axis] = static_cast<std::int64_t>(step);
      step *= static_cast<std::uint64_t>(shape[axis]);
    }
    return {data, dtype, shape, strides, device};
  }

  [[nodiscard]] bool empty() const { return std::ranges::find(shape, 0) != shape.end(); }

  template <std::same_as<const void> Const>
  operator BasicView<Const>() const
    requires(!std::is_const_v<Void>)
  {
    return {data, dtype, shape, strides, device};
  }
};

using View = BasicView<void>;
using ConstView = BasicView<const void>;

}  // namespace tileattn
