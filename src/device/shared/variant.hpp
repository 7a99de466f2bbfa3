// What a kernel is specialised on beside its config: the head dim and the problem's features.
#pragma once

#include "device/shared/element.hpp"

namespace tileattn::device {

inline constexpr int kLargestValueDim = 512;
inline constexpr int kLargestHeadDim = 576;  // of q and k, in latent attention
inline constexpr int kHeadDimStep = 8;  // other head dims are padded before they reach a kernel

/// Tensor cores truncate their sums, which shows in fp16 once they have more terms than this.
inline constexpr int kLongRowKeys = 16384;

/// The narrowest tile that holds a head dim: 32, 64, 96, 128, 192, 256, 512 or 576. 0 if none does.
constexpr int native_head_dim(long long dim) {
  if (dim < 1 || dim > kLargestHeadDim) return 0;
  if (dim > kLargestValueDim) return kLargestHeadDim;
  return round_up(static_cast<int>(dim), dim <= 128 ? 32 : dim <= 256 ? 64 : 256);
}

/// The rules for the two fields that every family's config begins with.
constexpr const char* broken_input_rule(const auto& config, bool takes_fp8 = false) {
  using DType = decltype(config.dtype);
  if (config.dtype != DType::fp16 && config.dtype != DType::bf16 &&
      !(takes_fp8 && config.dtype == DType::e4m3)) {
    return takes_fp8 ? "dtype must be fp16, bf16 or e4m3"
                     : "dtype must be fp16 or bf16; only the hopper family's forward takes e4m3";
  }
  if (config.d_head == 0 || config.d_head != native_head_dim(config.d_head)) {
    return "d_head must be 32, 64, 96, 128, 192, 256, 512 or 576";
  }
  return nullptr;
}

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
  bool left_padded = false;  ///< a request's keys need not begin with its first row of the cache

  bool narrow = false;       ///< dim or dim_v is less than the tile's width
  bool slim_values = false;  ///< the tiles of V and O are kSlimValueColumns wide

  /// Only a positive scale can be left to the softmax: it must keep the maximum a maximum, and a
  /// mask's -inf at -inf.
  bool scales_first = false;
  bool softcap = false;
  bool alibi = false;
  Bias bias = Bias::none;
  Mask mask = Mask::none;
  bool score_mod = false;
  bool mask_mod = false;
  bool listed =
      false;  ///< it visits only the blocks of its BlockLists, which have all masks but tensors
  bool sinks = false;
  bool dropout = false;
  bool saves = false;       ///< a forward kernel also writes what the backward pass needs
  bool max_scores = false;  ///< it also writes each row's largest score
  bool invariant = false;   ///< a forward kernel follows invariance.hpp
  bool folded = false;      ///< a Hopper forward kernel takes a Folding; the batching is not dense
  bool scattered = false;   ///< it copies a cache row by row, and so takes pages of any size
  bool latent = false;      ///< V is the first columns of K, and is not loaded again
  bool sparse = false;      ///< key_indices name the keys
  bool long_rows = false;   ///< the sums over more than kLongRowKeys keys are added up in parts
  Fp8 fp8 = Fp8::none;
  bool scaled = false;       ///< it applies the scales of e4m3 inputs that it does not read itself
  bool writes_fp16 = false;  ///< not bf16, where the config's dtype is e4m3
  /// For code that reads lengths and pages while earlier kernels may still be writing them.
  bool peeks = false;

  [[nodiscard]] constexpr bool has_scales() const { return scaled || fp8 != Fp8::none; }
  [[nodiscard]] constexpr Element q_element(Element wide) const {
    return fp8 == Fp8::qkv ? Element::e4m3 : wide;
  }
  [[nodiscard]] constexpr Element kv_element(Element wide) const {
    return fp8 == Fp8::none ? wide : Element::e4m3;
  }

  /// Whether an operand may hide a key from all queries.
  [[nodiscard]] constexpr bool hides_keys() const {
    return mask != Mask::none || bias != Bias::none || mask_mod;
  }

  /// Whether blocks of keys lie at fixed places of a page or of a ragged sequence, so that TMA
  /// cannot cut them at the first and the last visible key.
  [[nodiscard]] constexpr bool has_uncut_blocks() const {
    return paged || scattered || (invariant && batching != Batching::dense);
  }

  /// Whether the heads of a GQA group differ in more than their queries and sinks.
  [[nodiscard]] constexpr bool scores_differ_by_head() const {
    return hides_keys() || alibi || dropout || score_mod;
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
  return variant.slim_values ? kSlimValueColumns : min_of(d_head, kLargestValueDim);
}

}  // namespace tileattn::device
