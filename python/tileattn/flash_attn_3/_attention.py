"""FlashAttention-3's functions on dense and packed sequences."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from tileattn._arrays.torch_tensors import is_fp8
from tileattn._ops.attention import attention, attention_varlen
from tileattn._ops.torch.inputs import check_tensor
from tileattn.flash_attn._calls import as_flag, call_library, renamed, unpack, unpack_heads
from tileattn.flash_attn._forward_only import without_backward
from tileattn.flash_attn._used import only_used_rows
from tileattn.flash_attn._varlen import add_hints
from tileattn.flash_attn_3._options import NAMES, add_descales, mask_and_score_options
from tileattn.flash_attn_3._qv import check_qv, join

_WIDEST_WITH_GRADIENTS = 512
_QKV_NAMES = NAMES | {"q": "q in qkv", "k": "k in qkv", "v": "v in qkv"}
_NO_FP8_BACKWARD = "attention on float8_e4m3fn has no backward; train in 16 bits"
_NO_WIDE_BACKWARD = (
    "attention with qv has no backward if the head dims of q and qv add up to more than 512; "
    "train latent attention in its expanded form"
)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Computes ``softmax(softmax_scale * (q @ k.T + qv @ v.T)) @ v``, with gradients.

    Query ``i`` stands at position ``p = i + seqlen_k - seqlen_q``. The library chooses its own
    schedule, so ``num_splits``, ``pack_gqa`` and ``sm_margin`` change nothing.

    Args:
        q: (batch, seqlen_q, nheads, headdim).
        k: (batch, seqlen_k, nheads_k, headdim), where nheads_k divides nheads.
        v: (batch, seqlen_k, nheads_k, headdim_v).
        softmax_scale: The default is ``headdim ** -0.5``, where headdim includes that of qv.
        causal: Keeps the keys ``j <= p``.
        qv: (batch, seqlen_q, nheads, headdim_v): queries for the values.
        q_descale: float32, (batch, nheads_k). A float8_e4m3fn q is its stored numbers times this.
        k_descale: The same for k.
        v_descale: The same for v.
        window_size: ``(left, right)`` keeps ``p - left <= j <= p + right``; -1 is unbounded.
        attention_chunk: If above 0, keeps ``j // attention_chunk == p // attention_chunk``.
        softcap: If above 0, turns a score into ``softcap * tanh(score / softcap)``.
        deterministic: Whether the gradients must have the same bits on every run.
        return_attn_probs: Also return the log-sum-exp: float32, (batch, nheads, seqlen_q).

    Returns:
        The output, (batch, seqlen_q, nheads, headdim_v), or the pair of that and the log-sum-exp.
        With FP8 queries it is bfloat16.
    """
    options = mask_and_score_options(softmax_scale, causal, window_size, attention_chunk, softcap)
    add_descales(options, q, k, q_descale, k_descale, v_descale)
    return _attend(attention, (q, k, v), qv, options, deterministic, return_attn_probs, NAMES)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """``flash_attn_func`` with q, k and v in one tensor.

    qkv is (batch, seqlen, 3, nheads, headdim) or, with ``num_heads_q``,
    (batch, seqlen, nheads + 2 * nheads_k, headdim).
    """
    check_tensor("qkv", qkv)
    if qkv.dim() == 4:
        of_q, of_k, _ = unpack_heads(qkv, num_heads_q)
        heads, kv_heads = of_q.stop, of_k.stop - of_k.start
        q, k, v = qkv.split_with_sizes([heads, kv_heads, kv_heads], dim=2)
    else:
        q, k, v = unpack("qkv", qkv, ("batch", "seqlen", "3", "nheads", "headdim"))
    options = mask_and_score_options(softmax_scale, causal, window_size, attention_chunk, softcap)
    add_descales(options, q, k, q_descale, k_descale, v_descale)
    return _attend(
        attention, (q, k, v), None, options, deterministic, return_attn_probs, _QKV_NAMES
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """``flash_attn_func`` on sequences of different lengths, each with its own positions.

    Args:
        q: (total_q, nheads, headdim).
        k: (total_k, nheads_k, headdim).
        v: (total_k, nheads_k, headdim_v).
        cu_seqlens_q: (batch + 1,). Sequence ``s`` has the queries from entry ``s`` up to entry
            ``s + 1``.
        cu_seqlens_k: The same for keys.
        max_seqlen_q: The most queries in a sequence: a hint, which if wrong only costs time.
        max_seqlen_k: The same for keys.
        seqused_q: (batch,): how many of each sequence's queries count, from its first. The others
            have outputs and gradients of 0.
        seqused_k: The same for keys.

    Returns:
        The output, (total_q, nheads, headdim_v). The log-sum-exp is (nheads, total_q).
    """
    check_tensor("q", q)
    options = mask_and_score_options(softmax_scale, causal, window_size, attention_chunk, softcap)
    options.update(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    add_hints(options, max_seqlen_q, max_seqlen_k)
    add_descales(options, q, k, q_descale, k_descale, v_descale)
    try:
        options = only_used_rows(q, options, seqused_q, seqused_k)
    except (TypeError, ValueError) as error:
        raise renamed(error, NAMES) from None
    return _attend(
        attention_varlen, (q, k, v), qv, options, deterministic, return_attn_probs, NAMES
    )


def _attend(
    function: Callable[..., Any],
    tensors: tuple[Tensor, Tensor, Tensor],
    qv: Tensor | None,
    options: dict[str, Any],
    deterministic: bool,
    return_attn_probs: bool,
    names: Mapping[str, str],
) -> Any:
    check_tensor("q", tensors[0])
    options["deterministic"] = as_flag("deterministic", deterministic) or None
    return_lse = as_flag("return_attn_probs", return_attn_probs)
    reason = _NO_FP8_BACKWARD if is_fp8(tensors[1]) else None
    if qv is not None:
        check_qv(qv, *tensors)
        tensors = join(qv, *tensors)
        if tensors[0].shape[-1] > _WIDEST_WITH_GRADIENTS:
            reason = _NO_WIDE_BACKWARD
    if reason is None:
        return call_library(function, tensors, options, return_lse, names)

    def forward_only(q: Tensor, k: Tensor, v: Tensor, **own: Any) -> Any:
        return without_backward(reason, function, q, k, v, own)

    return call_library(forward_only, tensors, options, return_lse, names)
