"""flash-attn's function on a KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import check_storage, is_fp8
from tileattn._ops.attention import append_kv, attention_paged
from tileattn._ops.torch.inputs import any_requires_grad, check_tensor, refuse_fp8
from tileattn.flash_attn._calls import (
    DIM_MULTIPLE,
    as_flag,
    as_integer,
    check_axes,
    check_device,
    check_indices,
    check_same_dtype,
    on_padded_heads,
    renamed,
    score_options,
)
from tileattn.flash_attn._rope import Rotary, checked_rotary, rotated

_Tensors = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]  # q, the caches, k and v
_Paging = tuple[Tensor, Tensor | None, Tensor | None]  # the lengths, the table and the left padding

# What a step's errors call the arguments of the library's functions.
STEP_NAMES = {
    "seqlens_k": "cache_seqlens",
    "x": "q",
    "cos": "rotary_cos",
    "sin": "rotary_sin",
    "positions": "cache_seqlens",
}
_CACHE_AXES = (
    "batch_cache or num_blocks",
    "seqlen_cache or page_block_size",
    "nheads_k",
    "headdim",
)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the caches in place, and attends to all that they then hold.

    The options of the scores are those of ``flash_attn_func``. The results have no gradient.

    Args:
        q: (batch, seqlen_q, nheads, headdim).
        k_cache: (batch_cache, seqlen_cache, nheads_k, headdim) or, with ``block_table``,
            (num_blocks, page_block_size, nheads_k, headdim).
        v_cache: Likewise.
        k: New keys, (batch, seqlen_new, nheads_k, headdim), written from ``cache_seqlens`` on.
        v: New values, likewise.
        rotary_cos: (seqlen_ro, rotary_dim / 2). New key ``i`` is rotated at ``cache_seqlens + i``.
            So is query ``i`` if the call is causal or windowed; else each is at ``cache_seqlens``.
        rotary_sin: Likewise.
        cache_seqlens: An integer or (batch,): the lengths before the append, which are left as
            they are. None stands for full caches.
        cache_batch_idx: (batch,): each sequence's index in the caches. The default is its own.
        cache_leftpad: (batch,): each sequence's first row. ``cache_seqlens`` counts those before.
        block_table: (batch, blocks of a sequence): where its keys lie.
        rotary_interleaved: Whether the rotated pairs are neighbours, not rotary_dim / 2 apart.
        num_splits: Above 0, a sequence's results have the same bits in any batch.
        return_softmax_lse: Also return the log-sum-exp: float32, (batch, nheads, seqlen_q).

    Returns:
        The output, shaped as q, or the pair of that and the log-sum-exp.
    """
    check_axes("q", q, ("batch", "seqlen_q", "nheads", "headdim"))
    refuse_fp8("k_cache", k_cache, "tileattn.flash_attn")
    check_step(q, q.shape[0], k_cache, v_cache, k, v)
    check_storage(
        q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v, cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
    )  # fmt: skip
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = as_flag("return_softmax_lse", return_softmax_lse)
    # A fixed count is how flash-attn is made to treat a sequence alike in every batch.
    options["batch_invariant"] = bool(as_integer("num_splits", num_splits) > 0)
    batch, _, _, dim = q.shape
    table, capacity = page_table_of(q, batch, k_cache, cache_batch_idx, cache_leftpad, block_table)
    new = None if k is None else k.shape[1]
    lengths = lengths_after_append(q, batch, new, cache_seqlens, capacity)
    rotary = None
    if rotary_cos is not None or rotary_sin is not None:
        rotary = checked_rotary(rotary_cos, rotary_sin, rotary_interleaved, k, capacity)

    if table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    tensors, paging = (q, k_cache, v_cache, k, v), (lengths, table, cache_leftpad)
    step = _step_on_padded_copies if dim % DIM_MULTIPLE else _step
    try:
        if not any_requires_grad((*tensors, rotary_cos, rotary_sin)):
            return step(tensors, paging, rotary, options)
        with torch.no_grad():
            return step(tensors, paging, rotary, options)
    except (TypeError, ValueError) as error:
        table_name = "block_table" if cache_batch_idx is None else "cache_batch_idx"
        raise renamed(error, STEP_NAMES | {"page_table": table_name}) from None


def _step(
    tensors: _Tensors, paging: _Paging, rotary: Rotary | None, options: dict[str, Any]
) -> Any:
    q, k_cache, v_cache, k, v = tensors
    lengths, table, leftpad = paging
    if k is not None and v is not None:
        if rotary is None:
            append_kv(k_cache, v_cache, k, v, seqlens_k=lengths, page_table=table)
        else:
            advances = options["causal"] or options["window"] != (None, None)
            q = rotated(q, rotary, lengths - k.shape[1], None, advances)
            append_kv(k_cache, v_cache, k, v, seqlens_k=lengths, page_table=table, **rotary)
    return attention_paged(
        q, k_cache, v_cache, seqlens_k=lengths, page_table=table, key_starts=leftpad, **options
    )


def _step_on_padded_copies(
    tensors: _Tensors, paging: _Paging, rotary: Rotary | None, options: dict[str, Any]
) -> Any:
    _, k_cache, v_cache, k, _ = tensors

    def step(padded: Any, padded_options: dict[str, Any]) -> Any:
        results = _step(padded, paging, rotary, padded_options)
        if k is not None:
            for cache, copy in zip((k_cache, v_cache), padded[1:3], strict=True):
                cache.copy_(copy[..., : cache.shape[-1]])
        return results

    return on_padded_heads(step, tensors, options)


def check_step(
    q: Tensor,
    batch: int,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    is_k_packed: bool = False,
) -> None:
    """What the adapters rely on, and what of q must be right before the caches are written."""
    check_axes("k_cache", k_cache, _CACHE_AXES)
    check_axes("v_cache", v_cache, _CACHE_AXES)
    heads, dim = q.shape[-2:]
    _, _, kv_heads, kv_dim = k_cache.shape
    if dim != kv_dim or kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"q has shape {tuple(q.shape)}, but it must have the headdim of k_cache, {kv_dim}, "
            f"and a multiple of its {kv_heads} heads"
        )
    if k is None and v is None:
        return
    if k is None or v is None:
        raise ValueError("only one of k and v is given, but it must be both")
    tokens = ("total_new",) if is_k_packed else ("batch", "seqlen_new")
    check_axes("k", k, (*tokens, "nheads_k", "headdim"))
    check_tensor("v", v)
    if not is_k_packed and k.shape[0] != batch:
        raise ValueError(f"k has shape {tuple(k.shape)}, but it must have the batch of q, {batch}")
    if not is_fp8(k_cache):
        check_same_dtype("k_cache", k_cache, "q", q)
    check_device("k_cache", k_cache, q)


def page_table_of(
    q: Tensor,
    batch: int,
    k_cache: Tensor,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
) -> tuple[Tensor | None, int]:
    """The table, if one is needed, and the most keys that a sequence can hold."""
    pages, page_size, _, _ = k_cache.shape
    if block_table is not None:
        if cache_batch_idx is not None or cache_leftpad is not None:
            name = "cache_leftpad" if cache_batch_idx is None else "cache_batch_idx"
            raise ValueError(f"{name} is given, but with block_table it must be None")
        check_axes("block_table", block_table, ("batch", "max_num_blocks_per_seq"))
        return block_table, block_table.shape[1] * page_size
    if cache_leftpad is not None:
        check_indices("cache_leftpad", cache_leftpad, batch, q)
    if cache_batch_idx is not None:
        check_indices("cache_batch_idx", cache_batch_idx, batch, q)
        return cache_batch_idx.unsqueeze(1), page_size
    if pages < batch:
        raise ValueError(
            f"k_cache has shape {tuple(k_cache.shape)}, but without a table of pages or "
            f"cache_batch_idx it must hold the {batch} sequences of q"
        )
    return None, page_size


def lengths_after_append(
    q: Tensor, batch: int, appended: int | None, cache_seqlens: int | Tensor | None, capacity: int
) -> Tensor:
    """`appended` counts each sequence's new keys, and is None without k."""
    new = 0 if appended is None else appended
    if isinstance(cache_seqlens, Tensor):
        is_shared = cache_seqlens.shape != (batch,) and cache_seqlens.numel() == 1
        if not is_shared or cache_seqlens.device == q.device:  # reading it would wait for the GPU
            lengths = cache_seqlens.reshape(1).expand(batch) if is_shared else cache_seqlens
            check_indices("cache_seqlens", lengths, batch, q)
            return lengths + new if new else lengths
    if cache_seqlens is None:
        if appended is not None:
            raise ValueError("cache_seqlens is None, but it must say where k and v are appended")
        cache_seqlens = capacity
    length = as_integer("cache_seqlens", cache_seqlens, "an integer, a tensor or None")
    if not 0 <= length <= capacity - new:
        raise ValueError(
            f"cache_seqlens is {length}, but it must be 0 or more, and leave room for "
            f"{new} new keys among the {capacity} that a sequence can hold"
        )
    return q.new_full((batch,), length + new, dtype=torch.int32)
