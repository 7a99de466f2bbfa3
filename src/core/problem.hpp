#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "device/shared/element.hpp"
#include "device/shared/saved.hpp"
#include "device/shared/scalars.hpp"
#include "tileattn/dtype.hpp"
#include "tileattn/function.hpp"
#include "tileattn/view.hpp"

namespace tileattn {

/// A tensor whose rows are contiguous. Strides count elements and may be zero or negative.
template <class Void>
struct Rows {
  Void* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t head_stride = 0;

  friend bool operator==(const Rows&, const Rows&) = default;
};

/// A small or broadcast operand, aligned to its elements. Strides count elements, may be negative,
/// and are zero along an axis that it lacks.
template <class Void>
struct Broadcast {
  Void* data = nullptr;  ///< null when it is not given, or has no elements
  DType dtype = DType::fp32;
  std::int64_t batch_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t key_stride = 0;

  explicit operator bool() const { return data != nullptr; }
};

using Strided = Broadcast<const void>;

/// The gradient of a bias or of sinks, which is summed over each axis of stride zero.
using SummedGradient = Broadcast<void>;

/// What an e4m3 tensor's stored numbers are to be multiplied by: the `tensor` if it is given.
struct Scale {
  float number = 1;     ///< finite, and 0 or more
  Strided tensor = {};  ///< fp32, by sequence and by KV head; its entries are unchecked on a GPU
};

/// Offsets are within ±kLargestOffset: a number beyond is refused, a tensor's entry is clamped.
inline constexpr std::int64_t kLargestOffset = std::int64_t{1} << 30;

/// A KV cache. A contiguous one is a page for each request, and has no table.
struct Cache {
  Strided lengths = {};  ///< null unless the problem has a cache; batch_stride apart
  Strided table = {};    ///< batch_stride between requests, key_stride between a request's pages
  Strided starts = {};  ///< null unless it is left-padded; like the lengths, which count from row 0
  std::int64_t pages = 0;
  std::int64_t page_size = 0;  ///< may be 0 if a request can hold nothing
};

/// An attention call that has been validated: back ends check none of it again.
struct Problem {
  DType dtype = DType::fp32;  ///< of out, and of each of q, k and v that is not e4m3
  Device device;
  device::Fp8 fp8 = device::Fp8::none;
  Scale q_scale = {}, k_scale = {}, v_scale = {};  ///< 1 unless that tensor is e4m3

  // seq_q, heads and kv_heads are at least 1 when a back end runs, and so is batch unless packed.
  // Packed tensors have the total numbers of rows as seq_q and seq_k, and batch strides of zero.
  std::int64_t batch = 0;
  std::int64_t seq_q = 0;
  std::int64_t seq_k = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t dim = 0;
  std::int64_t dim_v = 0;

  double scale = 1;  ///< any sign; times log2(e) it is still finite in fp32

  // Position p sees the keys from p - lookback on and, if causal, up to p + lookahead: a window
  // with a right side counts as causal. Both are from 0 to 2^60.
  bool causal = false;
  std::int64_t lookahead = 0;
  std::optional<std::int64_t> lookback = std::nullopt;

  Rows<const void> q = {}, k = {}, v = {};
  Rows<void> out = {};
  Rows<float> lse = {};         ///< one number a row; data is null when it is not wanted
  Rows<float> max_scores = {};  ///< likewise

  double softcap = 0;            ///< 0 is none; else from 1e-12 to 1e12
  device::Scalars scalars = {};  ///< without q_scale and k_scale
  Strided alibi_slopes = {}, sinks = {}, bias = {}, mask = {};

  // Null if they are not given. The call's options own them.
  const Function::Body* score_mod = nullptr;
  const Function::Body* mask_mod = nullptr;  ///< or that of the block_mask
  BlockSize block_size = {};                 ///< of the block_mask
  /// All the queries and keys of its blocks, if the lengths are yet to be checked against them.
  std::optional<BlockSize> covered = std::nullopt;

  // A query's number counts from its sequence's first. So does a key's, whatever the key_range.
  double dropout = 0;
  const std::uint64_t* seed = nullptr;  ///< on the device; null if and only if dropout is 0

  // With neither, a sequence's offset is its number of keys less its number of queries.
  std::optional<std::int64_t> q_offset = std::nullopt;
  Strided q_offsets = {};

  // What is read from these is clamped: a start to the tensor, an end to the start and the tensor.
  Strided key_range = {};                        ///< an end lies one key_stride after its start
  Strided cu_seqlens_q = {}, cu_seqlens_k = {};  ///< batch + 1 entries, batch_stride apart

  std::optional<std::int64_t> top_k = std::nullopt;  ///< if there are key_indices; it may be 0
  Strided key_indices = {};  ///< row_stride between the rows of q, key_stride between their entries

  std::optional<std::int64_t> max_seqlen_q = std::nullopt, max_seqlen_k = std::nullopt;

  // With a cache, the batch_stride of k and v is that of a page, and seq_k is the most that a
  // request can hold. Only the queries may be packed: cu_seqlens_k is null.
  Cache cache = {};
  bool batch_invariant = false;

  void* workspace = nullptr;        ///< null, or as large as the back end asked for
  std::size_t workspace_bytes = 0;  ///< in a forward pass

  bool saves = false;  ///< the two below, for the backward pass; otherwise their data is null
  Rows<std::uint8_t> residuals = {};
  Rows<device::RowSum> row_sums = {};

  /// Whether the scale is applied before the softmax, and not by it. ALiBi's slopes are divided by
  /// a scale that is left to the softmax, and must not overflow.
  [[nodiscard]] bool scales_first() const {
    return !bias && (score_mod != nullptr || (scale < 1e-12 && softcap == 0));
  }

  [[nodiscard]] DType q_dtype() const { return fp8 == device::Fp8::qkv ? DType::e4m3 : dtype; }
  [[nodiscard]] DType kv_dtype() const { return fp8 == device::Fp8::none ? dtype : DType::e4m3; }

  /// Whether v is the first columns of k.
  [[nodiscard]] bool is_latent() const { return v == k && dim_v <= dim; }

  [[nodiscard]] bool packed() const { return static_cast<bool>(cu_seqlens_q); }

  [[nodiscard]] bool paged() const { return static_cast<bool>(cache.lengths); }

  /// Whether the sequences differ in a way that only their device knows.
  [[nodiscard]] bool ragged() const { return packed() || paged() || key_range || q_offsets; }

  [[nodiscard]] bool empty() const { return (batch == 0 && !packed()) || seq_q == 0 || heads == 0; }
};

/// A backward call that has been validated. The forward's results are only read, and its
/// `workspace` has the size that the back end asked for. It may be empty(), and still have
/// gradients to zero.
struct BackwardProblem : Problem {
  Rows<const void> d_out = {};
  Rows<const float> d_lse = {};  ///< data is null when there is none
  Rows<void> d_q = {}, d_k = {}, d_v = {};
  SummedGradient d_bias = {}, d_sinks = {};
  std::span<const std::optional<View>> d_captured = {};  ///< as in BackwardTensors
  bool deterministic = false;
};

/// A call of classify_blocks() that has been validated.
struct ClassifyProblem {
  const Function::Body* mask_mod;
  Device device;
  Axes shape;  ///< of `keep` and of `full`
  std::int64_t seq_q, seq_k, q_offset;
  std::uint8_t* keep;
  std::uint8_t* full;
};

}  // namespace tileattn
