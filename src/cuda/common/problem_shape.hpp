// All that the choice of kernels may depend on. None of it is an address or a tensor's contents.
#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/problem.hpp"
#include "cuda/common/function_source.hpp"
#include "device/shared/element.hpp"
#include "device/shared/forward_arguments.hpp"
#include "device/shared/hopper_rules.hpp"

namespace tileattn::cuda {

/// The sizes mean what they do in a Problem.
struct ProblemShape {
  DType dtype = DType::bf16;
  std::int64_t batch = 1;
  std::int64_t seq_q = 0;
  std::int64_t seq_k = 0;
  std::int64_t heads = 1;
  std::int64_t kv_heads = 1;
  std::int64_t dim = 0;
  std::int64_t dim_v = 0;
  std::optional<std::int64_t> max_seqlen_q = std::nullopt, max_seqlen_k = std::nullopt;
  std::optional<std::int64_t> lookback = std::nullopt;
  std::int64_t lookahead = 0;
  std::int64_t top_k = 0;  ///< if the features are sparse

  /// The options that are on. What follows from the sizes is left to variant().
  device::Variant features = {};
  Programs programs = {};
  /// Whether the mask function, or else the mask tensor, tells sequences and heads apart.
  bool masks_by_batch = false, masks_by_head = false;
  bool has_small_mask = true;    ///< a function could capture the tensor: its strides fit 32 bits
  bool has_fine_blocks = false;  ///< its block_mask has fewer keys in a block than is usual
  bool has_mask_tensor = false;  ///< that is to be read as the mask function

  bool is_top_left = false;  ///< the first query has the first key's position
  bool has_key_range = false;
  bool is_latent = false;  ///< V is the first columns of K, in a head that is wide enough to gain
  /// It stands for its class, and so gets the class's plain tiles whatever the costs.
  bool is_typical = false;
  bool has_workspace = true;
  bool has_tma_strides = true;    ///< all inputs suit TMA
  bool has_numbered_rows = true;  ///< K and V can be a ScatteredCache
  bool has_aligned_pages = true;  ///< there are pages, and each holds whole runs of kPageRun keys

  bool is_backward = false;
  bool is_deterministic = false;
  bool wants_d_bias = false;
  bool wants_d_sinks = false;
  std::int64_t captured_entries = 0;  ///< whose gradients are wanted
  bool batch_shares_bias = false;     ///< known only of a backward pass
  /// Whether the gradient of the bias is summed over batch, heads, queries and keys.
  std::array<bool, 4> d_bias_sums = {};

  /// Above 0 in a mixed batch, where the plan gives the decode kernel the requests that have no
  /// more queries, and a tiled kernel the others.
  int max_decode_queries = 0;

  friend bool operator==(const ProblemShape&, const ProblemShape&) = default;
  [[nodiscard]] std::size_t hash() const;

  [[nodiscard]] bool packed() const { return features.batching == device::Batching::packed; }
  [[nodiscard]] bool ragged() const { return features.batching != device::Batching::dense; }
  [[nodiscard]] bool mixed() const { return max_decode_queries > 0; }
  [[nodiscard]] bool empty() const { return (batch == 0 && !packed()) || seq_q == 0 || heads == 0; }

  /// The size of the tensors' batch axis. Packed tensors count as one entry.
  [[nodiscard]] std::int64_t batch_axis() const { return packed() ? 1 : batch; }
  [[nodiscard]] std::int64_t group() const { return heads / kv_heads; }
  [[nodiscard]] std::int64_t longest_q() const { return max_seqlen_q.value_or(seq_q); }
  [[nodiscard]] std::int64_t longest_k() const { return max_seqlen_k.value_or(seq_k); }

  /// A paged call has no `max_seqlen_q`, but this is how a packed batch of only decodes looks.
  [[nodiscard]] std::optional<std::int64_t> longest_in_paged_batch() const {
    return packed() && seq_q == batch ? std::optional<std::int64_t>(1) : std::nullopt;
  }

  /// Whether values within the keys could be read with them. Hidden keys are cleared as keys and as
  /// values, each at its own time.
  [[nodiscard]] bool may_be_latent() const {
    return is_wide() && dim_v <= dim && !features.hides_keys();
  }

  [[nodiscard]] bool has_fp8_keys() const { return features.fp8 != device::Fp8::none; }
  [[nodiscard]] DType q_dtype() const {
    return features.fp8 == device::Fp8::qkv ? DType::e4m3 : dtype;
  }
  /// Of a key and its value, in one head. A latent value takes none.
  [[nodiscard]] std::int64_t key_bytes() const;

  /// With the head dims that a kernel takes.
  [[nodiscard]] ProblemShape padded() const;

  /// The width of the tiles of q and k.
  [[nodiscard]] int d_head() const;
  [[nodiscard]] bool is_wide() const { return device::hopper::is_wide(d_head()); }
  [[nodiscard]] device::Element element() const { return device::element_of(*this); }

  /// For a kernel that copies with TMA, which fills up narrow tiles by itself.
  [[nodiscard]] device::Variant variant() const;

  /// For a kernel that must check the columns of a narrow head.
  [[nodiscard]] device::Variant checked_variant() const;

  /// Whether the keys must be widened or gathered, or TMA cannot copy them in runs that share a
  /// page.
  [[nodiscard]] bool needs_row_copies() const {
    return features.fp8 == device::Fp8::kv || features.sparse ||
           (features.paged && !has_aligned_pages);
  }
  /// How many e4m3 keys the Hopper family can widen beforehand, if that may pay. It does for a
  /// sequence with so many queries.
  [[nodiscard]] std::int64_t widened_keys() const;
  [[nodiscard]] int fewest_widening_queries() const;
  /// Whether TMA takes a box for each such run.
  [[nodiscard]] bool loads_small_boxes() const { return features.paged && !needs_row_copies(); }

  /// Whether a tiled kernel should visit only the blocks that the mask function leaves. That
  /// changes no batch-invariant bits, except in a long dQ, whose parts count the blocks that it
  /// visits.
  [[nodiscard]] bool wants_lists() const {
    if (features.invariant && is_backward && has_long_rows()) return false;
    // Few queries had better be folded and split, but on a cache Hopper takes only listed masks.
    return features.mask_mod && batch > 0 && has_workspace && std::min(seq_k, longest_k()) > 64 &&
           std::min(seq_q, longest_q()) > (features.paged ? 0 : 64);
  }

  /// Whether late queries see many more keys than early ones: causal, and with no narrow window.
  [[nodiscard]] bool is_triangular() const {
    return features.causal && lookback.value_or(seq_k) > seq_k / 2;
  }

  /// Whether a query may see so many keys that the truncation of its sums shows.
  [[nodiscard]] bool has_long_rows() const {
    const std::int64_t band = features.causal ? lookback.value_or(seq_k) : seq_k;
    return dtype == DType::fp16 && std::min(longest_k(), band) > device::kLongRowKeys;
  }
};

ProblemShape shape_of(const Problem& problem);
ProblemShape shape_of(const BackwardProblem& problem);

/// 0 if there is no view.
std::int64_t entries_of(const std::optional<View>& view);

/// Whether no stride is negative, or 2^39 or more.
bool suits_tma(const Rows<const void>& rows);

/// Whether no run of keys that begins at a multiple of kPageRun crosses from one page to another.
bool has_whole_runs(const Problem& problem);

/// Nothing if the rows of the problem's K and V cannot be numbered so.
std::optional<device::ScatteredCache> scattered_cache(const Problem& problem);

/// By the shortest of seq_q, seq_k and the window: up to 64, up to 1,024, above.
enum class LengthClass { brief, medium, lengthy };

/// All that the choice of a config may depend on, so that a new shape rarely compiles anything.
struct ProblemClass {
  DType dtype = DType::fp16;  ///< of q
  int d_head = 0;
  bool causal = false;
  LengthClass lengths = LengthClass::brief;

  friend auto operator<=>(const ProblemClass&, const ProblemClass&) = default;

  [[nodiscard]] bool fits(const auto& config) const {
    return config.dtype() == dtype && config.d_head() == d_head;
  }
};

ProblemClass class_of(const ProblemShape& shape);

/// A plain problem of the class, with one head as wide as the tile.
ProblemShape typical_shape(const ProblemClass& kind);

}  // namespace tileattn::cuda
