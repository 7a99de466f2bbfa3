"""The public functions on a KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, Literal, SupportsIndex, overload

from tileattn._arrays.base import Array
from tileattn._core import Config
from tileattn._ops.arguments import as_bool
from tileattn._ops.paged_dispatch import append, attend

if TYPE_CHECKING:
    from typing_extensions import TypedDict, Unpack

    class _Options(TypedDict, Generic[Array], total=False):
        page_table: Array | None
        cu_seqlens_q: Array | None
        batch_invariant: bool
        causal: bool
        window: Sequence[SupportsIndex | None] | None
        scale: float | None
        softcap: float | None
        alibi_slopes: Array | None
        sinks: Array | None
        q_offset: SupportsIndex | Array | None
        out: Array | None
        config: Config | str | None
        check: bool


@overload
def attention_paged(
    q: Array, k_cache: Array, v_cache: Array, *, seqlens_k: Array,
    return_lse: Literal[False] = ..., **_: Unpack[_Options[Array]],
) -> Array: ...  # fmt: skip
@overload
def attention_paged(
    q: Array, k_cache: Array, v_cache: Array, *, seqlens_k: Array,
    return_lse: Literal[True], **_: Unpack[_Options[Array]],
) -> tuple[Array, Array]: ...  # fmt: skip
@overload
def attention_paged(
    q: Array, k_cache: Array, v_cache: Array, *, seqlens_k: Array,
    return_lse: bool, **_: Unpack[_Options[Array]],
) -> Array | tuple[Array, Array]: ...  # fmt: skip
def attention_paged(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    *,
    seqlens_k: Array,
    page_table: Array | None = None,
    cu_seqlens_q: Array | None = None,
    batch_invariant: bool = False,
    causal: bool = False,
    window: Sequence[SupportsIndex | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    q_offset: SupportsIndex | Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    config: Config | str | None = None,
    check: bool = False,
) -> Array | tuple[Array, Array]:
    """``attention`` of each request's last tokens over its KV cache, for inference only.

    The other options are those of ``attention``. Lengths and page numbers are read on the device,
    so one CUDA graph serves as they change. A cache is never copied: its last axis must be
    contiguous; on a GPU its rows must start on 16-byte boundaries, with a head dim divisible by 8.

    Args:
        q: Queries, (batch, seq_q, heads, dim) or, with ``cu_seqlens_q``, (total_q, heads, dim).
        k_cache: Keys, (pages, page_size, kv_heads, dim) or, without ``page_table``,
            (batch, capacity, kv_heads, dim).
        v_cache: Values, likewise with dim_v.
        seqlens_k: int32 or int64, (batch,): each request's keys, the new ones included. A length
            is clamped to what the request can hold.
        page_table: int32 or int64, (batch, pages of a request). Entries past a request's length
            are never followed, and a page that does not exist reads as zeros.
        cu_seqlens_q: int32 or int64, (batch + 1,). Request ``r`` has the queries from entry ``r``
            up to entry ``r + 1``.
        batch_invariant: Gives a request's results the same bits alone as in any batch.
        check: Waits for the stream, and refuses a length, page or offset that is out of range.

    Returns:
        The output, shaped as q but with dim_v; with ``return_lse`` also the log-sum-exp,
        (batch, heads, seq_q) or (heads, total_q).

    Raises:
        TypeError, ValueError: An argument is not accepted. Nothing has been written.
        RuntimeError: The driver, the compiler or the GPU failed.
    """
    # Host time counts here, so common arguments pass without a function call.
    if type(causal) is not bool or type(return_lse) is not bool:
        causal, return_lse = as_bool("causal", causal), as_bool("return_lse", return_lse)
    if type(batch_invariant) is not bool or type(check) is not bool:
        batch_invariant = as_bool("batch_invariant", batch_invariant)
        check = as_bool("check", check)
    call = (
        q, k_cache, v_cache, None, sinks, alibi_slopes, None, None, None, None, None, q_offset,
        causal, window, scale, softcap, 0.0, None, config, False, None, None, return_lse, out,
        False,
    )  # fmt: skip
    paging = (seqlens_k, page_table, cu_seqlens_q, check)
    result: Array | tuple[Array, Array] = attend(call, paging, batch_invariant)
    return result


def append_kv(
    k_cache: Array,
    v_cache: Array,
    k: Array,
    v: Array,
    *,
    seqlens_k: Array,
    page_table: Array | None = None,
    cu_seqlens: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    rotary_interleaved: bool = False,
    check: bool = False,
) -> None:
    """Writes k and v to each request's last positions in the caches, for inference only.

    It changes no length, and leaves out a token that has no place in the caches.

    Args:
        k_cache: As in ``attention_paged``.
        v_cache: As in ``attention_paged``.
        k: New keys, (batch, seq, kv_heads, dim) or, with ``cu_seqlens``, (total, kv_heads, dim).
        v: New values, likewise with dim_v.
        seqlens_k: int32 or int64, (batch,): each request's keys, the new ones included.
        page_table: As in ``attention_paged``.
        cu_seqlens: int32 or int64, (batch + 1,). Request ``r`` has the tokens from entry ``r`` up
            to entry ``r + 1``.
        rotary_cos: (positions, n), in float32 or the dtype of the cache. The first ``2 * n``
            elements of a key are turned by the angles of its position.
        rotary_sin: Likewise. Give both or neither.
        rotary_interleaved: Whether the pairs that turn are neighbours, not ``n`` apart.
        check: Waits for the stream, and refuses a length, page or offset that is out of range.

    Raises:
        TypeError, ValueError: An argument is not accepted. Nothing has been written.
        RuntimeError: The driver, the compiler or the GPU failed.
    """
    if type(rotary_interleaved) is not bool or type(check) is not bool:
        rotary_interleaved = as_bool("rotary_interleaved", rotary_interleaved)
        check = as_bool("check", check)
    if (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("only one of rotary_cos and rotary_sin is given, but it must be both")
    append(
        (k_cache, v_cache, k, v, rotary_cos, rotary_sin, rotary_interleaved),
        (seqlens_k, page_table, cu_seqlens, check),
    )
