"""Attention on caches that already hold the new tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileattn._ops.attention import attention_paged
from tileattn._ops.torch import operators, traced
from tileattn.flash_attn_3._options import within_chunks
from tileattn.flash_attn_3._qv import join_caches


class Caches(NamedTuple):
    k: Tensor
    v: Tensor
    lengths: Tensor  # after the append
    table: Tensor | None
    leftpad: Tensor | None


def attend(
    q: Tensor, qv: Tensor | None, caches: Caches, chunk: int, options: dict[str, Any]
) -> Any:
    if qv is not None and traced.is_recorded():
        # Only when the graph runs is it known whether the caches are neighbours.
        values = (options[name] for name in _OPERATOR_OPTIONS)
        operator = torch.ops.tileattn.attention_with_qv.default
        results = operator(q, qv, *caches, chunk, *options["window"], *values)
        return results if options["return_lse"] else results[0]
    return _attend_now(q, qv, caches, within_chunks(options, chunk))


def _attend_now(q: Tensor, qv: Tensor | None, caches: Caches, options: dict[str, Any]) -> Any:
    k, v, lengths, table, leftpad = caches
    if qv is not None:
        q, k, v, table = join_caches(qv, q, k, v, table)
    return attention_paged(
        q, k, v, seqlens_k=lengths, page_table=table, key_starts=leftpad, **options
    )


def _run_operator(q: Tensor, qv: Tensor, *arguments: Any) -> Any:
    count = len(Caches._fields)
    chunk, left, right, *values = arguments[count:]
    options = dict(
        zip(_OPERATOR_OPTIONS, values, strict=True), window=(left, right), return_lse=True
    )
    with torch.no_grad():
        return _attend_now(q, qv, Caches(*arguments[:count]), within_chunks(options, chunk))


def _fake_results(q: Tensor, qv: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    *batch, seq_q, heads = q.shape[:-1]
    return qv.new_empty(qv.shape), q.new_empty((*batch, heads, seq_q), dtype=torch.float32)


_OPERATOR_OPTIONS = ("cu_seqlens_q", "scale", "softcap", "causal", "batch_invariant")
operators.define(
    "attention_with_qv",
    "(Tensor q, Tensor qv, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor? table, "
    "Tensor? leftpad, SymInt chunk, SymInt? left, SymInt? right, "
    "Tensor? cu_seqlens_q, float? scale, float? softcap, bool causal, bool batch_invariant) "
    "-> (Tensor, Tensor)",
    _run_operator,
    _fake_results,
)
