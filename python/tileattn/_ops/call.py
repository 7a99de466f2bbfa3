"""The arguments of an attention call, as they travel to the binding."""

from __future__ import annotations

from typing import Any, NamedTuple

from tileattn._ops.arguments import as_probability


class Call(NamedTuple):
    """In the order of the binding's `Argument`. An Exchange takes a bare tuple, which is cheaper.

    Only the flags have been checked. An array is a framework's, or its `_core.View`. The arrays
    come first, and among them those that can have a gradient.
    """

    q: Any
    k: Any
    v: Any
    bias: Any = None
    sinks: Any = None
    alibi_slopes: Any = None
    mask: Any = None
    key_range: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    seed: Any = None
    q_offset: Any = None  # an array or a number
    causal: bool = False
    window: Any = None
    scale: Any = None
    softcap: Any = None
    dropout: Any = 0.0
    deterministic: bool | None = None
    config: Any = None
    packed: bool = False
    max_seqlen_q: Any = None
    max_seqlen_k: Any = None
    return_lse: bool = False
    out: Any = None
    saves: bool = False  # with return_lse: a third result holds what the backward needs


class Paging(NamedTuple):
    """Where each request's tokens lie in a cache."""

    seqlens_k: Any
    page_table: Any
    cu_seqlens: Any
    check: bool


class Append(NamedTuple):
    """The other arguments of `append_kv`."""

    k_cache: Any
    v_cache: Any
    k: Any
    v: Any
    rotary_cos: Any
    rotary_sin: Any
    rotary_interleaved: bool


DIFFERENTIABLE_COUNT = Call._fields.index("sinks") + 1
ARRAY_COUNT = Call._fields.index("q_offset") + 1


def call_with_seed(q: Any, k: Any, v: Any, **options: Any) -> Call:
    """From the keywords of `attention` or `attention_varlen`, and the `seed` that dropout needs."""
    call = Call(q, k, v, packed="cu_seqlens_q" in options, **options)
    if as_probability("dropout", call.dropout) and call.seed is None:
        raise ValueError(f"dropout is {call.dropout}, but there is no seed")
    return call
