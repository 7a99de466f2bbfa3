#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "tileattn/config.hpp"
#include "tileattn/function.hpp"
#include "tileattn/view.hpp"

namespace tileattn {

/// A sliding window: the query at position p sees the keys from p - left to p + right. An empty
/// side is unbounded, and a negative one is an error.
struct Window {
  std::optional<std::int64_t> left = std::nullopt;
  std::optional<std::int64_t> right = std::nullopt;
};

/// Zeroes attention probabilities at the rate `probability`, from 0 to 1, and scales up the others.
/// The LSE is not affected. The mask depends on the seed and the batch, head, query and key index.
struct Dropout {
  double probability = 0;

  /// One int64 on the device of q. It is read when the call runs, so graph replays can differ.
  ConstView seed;
};

/// What the numbers of an e4m3 tensor are multiplied by to give its values; the default is 1. It is
/// a number, or fp32 that broadcasts to (batch, kv_heads) and is read when the call runs.
/// It must be finite and 0 or more. An entry that is not throws on the CPU, and gives NaN on a GPU.
using Fp8Scale = std::variant<std::monostate, double, ConstView>;

/// Query i has the position p = i + q_offset. Its score for key j is scale · q·k, then
/// softcap · tanh(score / softcap), then minus slope · |p - j|, then plus the bias, then masked.
/// All tensors are on the device of q, are aligned to their elements and may have any strides.
struct AttentionOptions {
  /// Keeps the keys j <= p.
  bool causal = false;

  Window window = {};

  /// Any finite value; the default is 1 / sqrt(dim).
  std::optional<double> scale = std::nullopt;

  /// From 1e-12 to 1e12.
  std::optional<double> softcap = std::nullopt;

  /// (heads) or (batch, heads), in fp32 or the dtype of out.
  std::optional<ConstView> alibi_slopes = std::nullopt;

  /// Attention sinks, (heads) in fp32 or the dtype of out: more logits in the softmax's sum.
  std::optional<ConstView> sinks = std::nullopt;

  /// In fp32 or the dtype of out. It broadcasts to (batch, heads, seq_q, seq_k).
  std::optional<ConstView> bias = std::nullopt;

  /// Boolean; true keeps a score. It broadcasts like the bias.
  std::optional<ConstView> mask = std::nullopt;

  /// A number within ±2^30, or () or (batch) in int32 or int64, whose entries are clamped to that.
  /// The default is seq_k - seq_q.
  std::variant<std::monostate, std::int64_t, ConstView> q_offset = {};

  /// (batch, 2) in int32 or int64: keeps start <= j < end. Other keys and values are never read.
  std::optional<ConstView> key_range = std::nullopt;

  std::optional<Dropout> dropout = std::nullopt;

  /// Makes the backward bitwise repeatable. The forward always is.
  bool deterministic = false;

  /// Gives a query row bitwise the same output and log-sum-exp in any batch, chunk or decode step.
  /// With `deterministic`, a sequence's gradients do not depend on its batch either.
  bool batch_invariant = false;

  /// Receives each row's log-sum-exp: fp32, (batch, heads, seq_q) or, packed, (heads, total_q).
  std::optional<View> lse = std::nullopt;

  /// Selects the GPU kernel. It must match the inputs on the CPU too.
  KernelChoice config = {};

  /// A cudaStream_t of the tensors' device. Null is the default stream. Unused on the CPU.
  void* stream = nullptr;

  /// GPU memory, aligned to 16 bytes, that nothing else uses until the call has run. attention()
  /// and attention_varlen() work without it, but some calls are then slower.
  std::span<std::byte> workspace = {};

  /// For training: saved_bytes() on the device of q, aligned to 16 bytes. The forward writes what
  /// rounding drops from `out` and `lse`, and the backward reads it. Without it, the backward
  /// first runs the forward again.
  std::span<std::byte> saved = {};

  /// Each is only for an e4m3 tensor. Query heads take the entry of their KV head.
  Fp8Scale q_scale = {};
  Fp8Scale k_scale = {};
  Fp8Scale v_scale = {};

  /// (batch, seq_q, top_k) or, packed, (total_q, top_k), in int32 or int64: the keys of its own
  /// sequence that each query may see. A negative entry is skipped, and a repeated one counts
  /// again. One past the sequence's end throws on the CPU, and makes the query's rows NaN on a GPU.
  /// It is for inference only.
  std::optional<ConstView> key_indices = std::nullopt;

  /// score_mod(score, b, h, p, j) gives the new score. It follows the bias, and precedes the masks.
  /// h is the query head, and p and j count within sequence b.
  Function score_mod = {};

  /// mask_mod(b, h, p, j) is true for the scores to keep. It combines with every other mask.
  Function mask_mod = {};

  /// In place of mask_mod.
  std::optional<BlockMask> block_mask = std::nullopt;

  /// Receives each row's largest score, after score_mod and the masks: fp32, shaped like `lse`. It
  /// is -inf for a row that sees no key. Sinks and dropout play no part.
  std::optional<View> max_scores = std::nullopt;
};

/// Writes softmax(scale · q kᵀ) v to `out`. On a GPU the work is queued and the call returns.
///
///   q    (batch, seq_q, heads,    dim)      k  (batch, seq_k, kv_heads, dim)
///   out  (batch, seq_q, heads,    dim_v)    v  (batch, seq_k, kv_heads, dim_v)
///
/// The last axis of each must be contiguous. On a GPU each row must also start on a 16-byte
/// boundary, and dim and dim_v must be multiples of 8 up to 512. For inference dim may be up to
/// 576. If v is the first columns of k, as in latent attention, the pair is read once.
///
/// All four have one dtype, or else k and v are e4m3. If q is e4m3 too, `out` is fp16 or bf16. A
/// call with e4m3 takes no dropout or `saved`, and on a GPU its head dims are multiples of 16.
void attention(const ConstView& q, const ConstView& k, const ConstView& v, const View& out,
               const AttentionOptions& options = {});

/// The offsets of variable-length sequences in packed tensors.
struct Packing {
  /// (batch + 1) in int32 or int64: sequence s has the rows from entry s up to entry s + 1.
  /// They are on the device of q, and are clamped to the tensors. The batch ends where either
  /// first decreases, so a fixed-size buffer may have an unused tail.
  ConstView cu_seqlens_q;
  ConstView cu_seqlens_k;

  /// Hints for choosing a kernel. A wrong one only costs time.
  std::optional<std::int64_t> max_seqlen_q = std::nullopt;
  std::optional<std::int64_t> max_seqlen_k = std::nullopt;
};

/// attention() on packed sequences, whose tensors have no batch axis. It takes no bias, mask or
/// key_range. A row outside every sequence is treated as fully masked.
void attention_varlen(const ConstView& q, const ConstView& k, const ConstView& v, const View& out,
                      const Packing& packing, const AttentionOptions& options = {});

/// The size of the optional workspace, which depends only on shapes and options, `saved` among
/// them. It is 0 on the CPU and for most calls. With it, a call with few queries can split its keys
/// over the GPU.
std::size_t attention_workspace_bytes(const ConstView& q, const ConstView& k, const ConstView& v,
                                      const AttentionOptions& options = {});

std::size_t attention_workspace_bytes(const ConstView& q, const ConstView& k, const ConstView& v,
                                      const Packing& packing, const AttentionOptions& options = {});

}  // namespace tileattn
