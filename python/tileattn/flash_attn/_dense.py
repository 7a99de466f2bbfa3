"""flash-attn's functions on a batch of sequences of one length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tileattn._ops.attention import attention
from tileattn.flash_attn._calls import attend, score_options, unpack

_KV_NAMES = {"k": "kv[:, :, 0]", "v": "kv[:, :, 1]"}
_QKV_NAMES = {"q": "qkv[:, :, 0]", "k": "qkv[:, :, 1]", "v": "qkv[:, :, 2]"}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Computes ``softmax(softmax_scale * q @ k.T) @ v``, with gradients for q, k and v.

    Query ``i`` stands at position ``p = i + seqlen_k - seqlen_q``.

    Args:
        q: (batch, seqlen_q, nheads, headdim).
        k: (batch, seqlen_k, nheads_k, headdim), where nheads_k divides nheads.
        v: Likewise.
        dropout_p: The chance that an attention probability is zeroed. Pass 0 in evaluation.
        softmax_scale: The default is ``headdim ** -0.5``.
        causal: Keeps the keys ``j <= p``.
        window_size: ``(left, right)`` keeps ``p - left <= j <= p + right``; -1 is unbounded.
        softcap: If above 0, turns a score into ``softcap * tanh(score / softcap)``.
        alibi_slopes: (nheads,) or (batch, nheads). Subtracts ``slope * abs(p - j)``.
        deterministic: Whether the gradients must have the same bits on every run.
        return_attn_probs: Return ``(out, softmax_lse, None)``. No probabilities are stored.

    Returns:
        The output, shaped as q. The log-sum-exp is float32, (batch, nheads, seqlen_q).
    """
    training = (dropout_p, deterministic)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes, training)
    return attend(attention, (q, k, v), options, return_attn_probs, {})


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """``flash_attn_func`` with k and v in one tensor, (batch, seqlen_k, 2, nheads_k, headdim)."""
    k, v = unpack("kv", kv, ("batch", "seqlen_k", "2", "nheads_k", "headdim"))
    training = (dropout_p, deterministic)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes, training)
    return attend(attention, (q, k, v), options, return_attn_probs, _KV_NAMES)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """``flash_attn_func`` with q, k and v in one tensor, (batch, seqlen, 3, nheads, headdim)."""
    q, k, v = unpack("qkv", qkv, ("batch", "seqlen", "3", "nheads", "headdim"))
    training = (dropout_p, deterministic)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes, training)
    return attend(attention, (q, k, v), options, return_attn_probs, _QKV_NAMES)
