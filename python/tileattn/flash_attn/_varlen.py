"""flash-attn's functions on sequences that are packed one after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tileattn._arguments import as_probability
from tileattn._arrays.torch_tensors import check_storage
from tileattn._ops.attention import attention_paged, attention_varlen
from tileattn._ops.torch.inputs import check_tensor
from tileattn.flash_attn._calls import (
    DIM_MULTIPLE,
    as_integer,
    as_number,
    attend,
    check_axes,
    check_indices,
    on_padded_heads,
    score_options,
    unpack,
)
from tileattn.flash_attn._forward_only import without_backward

_KV_NAMES = {"k": "kv[:, 0]", "v": "kv[:, 1]"}
_QKV_NAMES = {
    "q": "qkv[:, 0]",
    "k": "qkv[:, 1]",
    "v": "qkv[:, 2]",
    "cu_seqlens_q": "cu_seqlens",
    "cu_seqlens_k": "cu_seqlens",
    "max_seqlen_q": "max_seqlen",
    "max_seqlen_k": "max_seqlen",
}
PAGED_NAMES = {"k_cache": "k", "v_cache": "v"}
_NO_BACKWARD = (
    "flash_attn_varlen_func has no backward with block_table; "
    "to train, pass k and v packed, or else detach the result"
)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """``flash_attn_func`` on sequences of different lengths, each with its own positions.

    Args:
        q: (total_q, nheads, headdim).
        k: (total_k, nheads_k, headdim) or, with ``block_table``,
            (num_blocks, page_block_size, nheads_k, headdim).
        v: Likewise.
        cu_seqlens_q: (batch + 1,). Sequence ``s`` has the queries from entry ``s`` up to entry
            ``s + 1``.
        cu_seqlens_k: The same for keys. With ``block_table`` only its differences count.
        max_seqlen_q: The most queries in a sequence: a hint, which if wrong only costs time.
        max_seqlen_k: The same for keys.
        block_table: (batch, blocks of a sequence): where its keys lie. A backward then raises.

    Returns:
        The output, shaped as q. With ``return_attn_probs``, ``(out, softmax_lse, None)``, where
        the log-sum-exp is float32, (nheads, total_q).
    """
    scores = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    if block_table is not None:
        if as_probability("dropout_p", as_number("dropout_p", dropout_p)):
            raise ValueError(f"dropout_p is {dropout_p}, but with block_table it must be 0")
        options = score_options(*scores) | paging(q, cu_seqlens_q, cu_seqlens_k, block_table)
        return attend(attend_blocks, (q, k, v), options, return_attn_probs, PAGED_NAMES)
    options = score_options(*scores, (dropout_p, deterministic))
    add_hints(options, max_seqlen_q, max_seqlen_k)
    tensors = (q, k, v, cu_seqlens_q, cu_seqlens_k)
    return attend(attention_varlen, tensors, options, return_attn_probs, {})


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """``flash_attn_varlen_func`` with k and v in one tensor, (total_k, 2, nheads_k, headdim)."""
    k, v = unpack("kv", kv, ("total_k", "2", "nheads_k", "headdim"))
    training = (dropout_p, deterministic)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes, training)
    add_hints(options, max_seqlen_q, max_seqlen_k)
    tensors = (q, k, v, cu_seqlens_q, cu_seqlens_k)
    return attend(attention_varlen, tensors, options, return_attn_probs, _KV_NAMES)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """``flash_attn_varlen_func`` with q, k and v in one tensor, (total, 3, nheads, headdim)."""
    q, k, v = unpack("qkv", qkv, ("total", "3", "nheads", "headdim"))
    training = (dropout_p, deterministic)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes, training)
    add_hints(options, max_seqlen, max_seqlen)
    tensors = (q, k, v, cu_seqlens, cu_seqlens)
    return attend(attention_varlen, tensors, options, return_attn_probs, _QKV_NAMES)


def add_hints(options: dict[str, Any], max_seqlen_q: object, max_seqlen_k: object) -> None:
    options["max_seqlen_q"] = _hint("max_seqlen_q", max_seqlen_q)
    options["max_seqlen_k"] = _hint("max_seqlen_k", max_seqlen_k)


def _hint(name: str, value: object) -> object:
    """A hint is not worth the wait for a tensor's value. Tensor's isinstance is slow."""
    if type(value) is int or value is None:
        return value
    return None if isinstance(value, Tensor) else as_integer(name, value)


def paging(
    q: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, block_table: Tensor
) -> dict[str, Tensor]:
    """Keywords of `attention_paged`."""
    check_tensor("q", q)
    check_axes("cu_seqlens_q", cu_seqlens_q, ("batch + 1",))
    check_indices("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape[0], q)
    check_storage(cu_seqlens_k=cu_seqlens_k)
    lengths = cu_seqlens_k.diff().clamp_(min=0)  # a buffer's unused tail is empty sequences
    return {"seqlens_k": lengths, "page_table": block_table, "cu_seqlens_q": cu_seqlens_q}


def attend_blocks(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """As in flash-attn, only the backward is refused."""
    return without_backward(_NO_BACKWARD, _attend_any_width, q, k, v, options)


def _attend_any_width(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    is_odd = q.ndim > 0 and q.shape[-1] % DIM_MULTIPLE != 0
    # Anything but three equal widths is left for the library to take or to refuse.
    if not is_odd or any(getattr(x, "shape", ())[-1:] != q.shape[-1:] for x in (k, v)):
        return attention_paged(q, k, v, **options)
    return on_padded_heads(lambda copies, own: attention_paged(*copies, **own), (q, k, v), options)
