#pragma once

namespace tileattn::device {

enum class Batching {
  dense,   ///< all sequences alike
  ranged,  ///< each has its own range of keys or its own offset
  packed,  ///< each has its own range of rows in tensors without a batch axis
};

enum class Bias { none, like_q, fp32 };

enum class Mask { none, per_key, per_score };

/// The properties of a problem that change a kernel's code. What is off costs nothing.
struct Variant {
  bool causal = false;    ///< what a query sees ends with its position
  bool windowed = false;  ///< what it sees begins with its position
  Batching batching = Batching::dense;
  bool paged = false;  ///< the keys lie in a cache; the batching is the queries', and not dense

  bool narrow = false;       ///< dim or dim_v is less than the tile's width
  bool slim_values = false;  ///< the tiles of V and O are kSlimValueColumns wide

  /// Only a positive scale can be left to the softmax: it must keep the maximum a maximum, and a
  /// mask's -inf at -inf.
  bool scales_first = false;
  bool softcap = false;
  bool alibi = false;
  Bias bias = Bias::none;
  Mask mask = Mask::none;
  bool sinks = false;
  bool dropout = false;
  bool saves = false;  ///< a forward kernel also writes what the backward pass needs
  /// For code within a kernel that reads lengths and pages before earlier kernels have ended.
  bool peeks = false;

  /// Whether an operand may hide a key from all queries.
  [[nodiscard]] constexpr bool hides_keys() const {
    return mask != Mask::none || bias != Bias::none;
  }

  friend constexpr bool operator==(const Variant&, const Variant&) = default;
};

/// For code that runs seldom, and so serves any mask by position.
constexpr Variant with_any_window(Variant variant) {
  variant.causal = variant.windowed = true;
  return variant;
}

inline constexpr int kSlimValueColumns = 128;

/// Of the tiles of V and O.
constexpr int value_width(int d_head, Variant variant) {
  return variant.slim_values ? kSlimValueColumns : d_head;
}

}  // namespace tileattn::device
