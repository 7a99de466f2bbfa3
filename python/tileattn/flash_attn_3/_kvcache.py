"""FlashAttention-3's functions for a KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import check_storage, is_fp8
from tileattn._ops.attention import append_kv
from tileattn._ops.torch.inputs import check_tensor
from tileattn.flash_attn._calls import (
    as_flag,
    as_integer,
    check_axes,
    check_device,
    check_indices,
    count_sequences,
    renamed,
    score_options,
)
from tileattn.flash_attn._kvcache import STEP_NAMES, check_step, lengths_after_append, page_table_of
from tileattn.flash_attn._rope import Rotary, checked_rotary, rotated
from tileattn.flash_attn_3._caches import Caches, attend
from tileattn.flash_attn_3._options import NAMES, add_descales
from tileattn.flash_attn_3._qv import check_qv

_NAMES = NAMES | STEP_NAMES | {"cu_seqlens": "cu_seqlens_k_new"}


class _Tokens(NamedTuple):
    """The new keys and values."""

    k: Tensor
    v: Tensor
    cu_seqlens: Tensor | None

    def counts(self) -> int | Tensor:
        return self.k.shape[1] if self.cu_seqlens is None else self.cu_seqlens.diff().clamp_(min=0)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the caches in place, and attends to all that they then hold.

    The other options are those of ``flash_attn_func``. The results have no gradient.
    ``max_seqlen_q`` and ``scheduler_metadata`` are not needed.

    Args:
        q: (batch, seqlen_q, nheads, headdim) or, with ``cu_seqlens_q``, (total_q, nheads, headdim).
        k_cache: (batch_cache, seqlen_cache, nheads_k, headdim) or, with ``page_table``,
            (num_pages, page_size, nheads_k, headdim).
        v_cache: Likewise, with headdim_v.
        k: New keys, written from ``cache_seqlens`` on: (batch, seqlen_new, nheads_k, headdim) or,
            with ``cu_seqlens_k_new``, (total_new, nheads_k, headdim).
        v: New values, likewise.
        qv: Queries for the values. Unless the caches are neighbouring columns of one tensor, the
            batch's pages are then copied, with a warning.
        rotary_cos: (seqlen_ro, rotary_dim / 2). New key ``i`` is rotated at ``rotary_seqlens + i``.
            So is query ``i`` if the call is causal, windowed or chunked; else each is at
            ``rotary_seqlens``.
        rotary_sin: Likewise.
        cache_seqlens: An integer or (batch,): the lengths before the append, which are left as
            they are. None stands for full caches.
        cache_batch_idx: (batch,): each sequence's index in the caches, or in ``page_table``.
        cache_leftpad: (batch,): each sequence's first row. ``cache_seqlens`` counts those before.
        page_table: (batch_cache, pages of a sequence): where its keys lie.
        cu_seqlens_q: (batch + 1,): the offsets of packed queries.
        cu_seqlens_k_new: The same for k and v.
        rotary_seqlens: (batch,). The default is ``cache_seqlens``.
        rotary_interleaved: Whether the rotated pairs are neighbours, not rotary_dim / 2 apart.
        num_splits: Above 0, a sequence's results have the same bits in any batch.
        return_softmax_lse: Return the output, the log-sum-exp and two empty tensors, which stand
            for FlashAttention-3's results of the KV splits.
    """
    rows = ("batch", "seqlen_q") if cu_seqlens_q is None else ("total_q",)
    check_axes("q", q, (*rows, "nheads", "headdim"))
    batch = q.shape[0] if cu_seqlens_q is None else count_sequences("cu_seqlens_q", cu_seqlens_q, q)
    check_step(q, batch, k_cache, v_cache, k, v, cu_seqlens_k_new is not None)
    if qv is not None:
        check_qv(qv, q, k_cache, v_cache, "_cache")
    for name, indices, count in [
        ("cache_leftpad", cache_leftpad, batch),
        ("cu_seqlens_k_new", None if k is None else cu_seqlens_k_new, batch + 1),
        ("rotary_seqlens", None if rotary_cos is None else rotary_seqlens, batch),
    ]:
        if indices is not None:
            check_indices(name, indices, count, q)
    check_storage(
        q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v, cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, page_table=page_table,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new, rotary_seqlens=rotary_seqlens,
    )  # fmt: skip
    options = score_options(softmax_scale, causal, window_size, softcap, None)
    chunk = as_integer("attention_chunk", attention_chunk)
    add_descales(options, q, k_cache, q_descale, k_descale, v_descale)
    options["cu_seqlens_q"] = cu_seqlens_q
    options["return_lse"] = as_flag("return_softmax_lse", return_softmax_lse)
    options["batch_invariant"] = bool(as_integer("num_splits", num_splits) > 0)
    rotary = None
    if rotary_cos is not None or rotary_sin is not None:
        rotary = checked_rotary(rotary_cos, rotary_sin, rotary_interleaved, k, 0)
    tokens = None if k is None or v is None else _Tokens(k, v, cu_seqlens_k_new)
    table, capacity = _table(q, batch, k_cache, cache_batch_idx, page_table)
    if table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    lengths = _lengths(q, batch, tokens, cache_seqlens, capacity)
    caches = Caches(k_cache, v_cache, lengths, table, cache_leftpad)
    advances = options["causal"] or options["window"] != (None, None) or chunk > 0

    try:
        with torch.no_grad():
            if tokens is not None:
                q = _append(q, caches, tokens, rotary, rotary_seqlens, advances, options)
            results = attend(q, qv, caches, chunk, options)
    except (TypeError, ValueError) as error:
        table_name = "cache_batch_idx" if page_table is None else "page_table"
        names = {} if rotary_seqlens is None else {"positions": "rotary_seqlens"}
        raise renamed(error, _NAMES | names | {"page_table": table_name}) from None
    if not options["return_lse"]:
        return results
    return *results, results[1].new_empty(0), results[1].new_empty(0)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor. The kernels schedule themselves, so there is nothing to plan."""
    check_tensor("cache_seqlens", cache_seqlens)
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _lengths(
    q: Tensor, batch: int, tokens: _Tokens | None, before: int | Tensor | None, capacity: int
) -> Tensor:
    counts = None if tokens is None else tokens.counts()
    if isinstance(counts, Tensor):
        return lengths_after_append(q, batch, 0, before, capacity) + counts
    return lengths_after_append(q, batch, counts, before, capacity)


def _table(
    q: Tensor,
    batch: int,
    k_cache: Tensor,
    cache_batch_idx: Tensor | None,
    page_table: Tensor | None,
) -> tuple[Tensor | None, int]:
    """The table, if one is needed, and the most keys that a sequence can hold."""
    if page_table is None:
        return page_table_of(q, batch, k_cache, cache_batch_idx, None, None)
    table = _rows_of_batch(q, batch, page_table, cache_batch_idx)
    return table, table.shape[1] * k_cache.shape[1]


def _rows_of_batch(q: Tensor, batch: int, table: Tensor, cache_batch_idx: Tensor | None) -> Tensor:
    check_axes("page_table", table, ("batch_cache", "max_num_pages_per_seq"))
    if table.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"page_table has dtype {table.dtype}, but it must be int32 or int64")
    check_device("page_table", table, q)
    if table.shape[0] != batch and (cache_batch_idx is None or table.shape[0] == 0):
        raise ValueError(
            f"page_table has shape {tuple(table.shape)}, "
            f"but it must have a row for each of the {batch} sequences"
        )
    if cache_batch_idx is None:
        return table
    check_indices("cache_batch_idx", cache_batch_idx, batch, q)
    # An index that is out of range gets pages that do not exist.
    rows = cache_batch_idx.clamp(0, table.shape[0] - 1)
    return table[rows].where((rows == cache_batch_idx).unsqueeze(1), -1)


def _append(
    q: Tensor,
    caches: Caches,
    tokens: _Tokens,
    rotary: Rotary | None,
    rotary_seqlens: Tensor | None,
    advances: bool,
    options: dict[str, Any],
) -> Tensor:
    """Returns q, after any RoPE."""
    k = tokens.k
    keywords: dict[str, Any] = {}
    if is_fp8(caches.k) and not is_fp8(k):
        keywords.update(k_scale=options["k_scale"], v_scale=options["v_scale"])
    if rotary is not None:
        starts = caches.lengths - tokens.counts() if rotary_seqlens is None else rotary_seqlens
        q = rotated(q, rotary, starts, options["cu_seqlens_q"], advances)
        # append_kv can rotate only 16-bit tokens, at their places in the cache.
        if rotary_seqlens is None and not is_fp8(k):
            keywords.update(rotary)
        else:
            k = rotated(k, rotary, starts, tokens.cu_seqlens, advances=True)
    append_kv(
        caches.k, caches.v, k, tokens.v,
        seqlens_k=caches.lengths, page_table=caches.table, cu_seqlens=tokens.cu_seqlens, **keywords,
    )  # fmt: skip
    return q
