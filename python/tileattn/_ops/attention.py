"""The public functions on attention and a KV cache. Their options are rows of the core's table."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, SupportsIndex, overload

from tileattn import _core
from tileattn._arguments import as_bool, refusal
from tileattn._arrays.base import Array
from tileattn._core import Config
from tileattn._functions.blocks import BlockMask
from tileattn._functions.tracing import MaskMod, ScoreMod
from tileattn._ops.call import DENSE, PACKED, PAGED, PAGED_NAMES, Append, Call, Signature
from tileattn._ops.dispatch import Operation, dispatch

if TYPE_CHECKING:
    from typing_extensions import TypedDict, Unpack

    class _Options(TypedDict, Generic[Array], total=False):
        causal: bool
        window: Sequence[SupportsIndex | None] | None
        scale: float | None
        softcap: float | None
        alibi_slopes: Array | None
        sinks: Array | None
        q_offset: SupportsIndex | Array | None
        key_indices: Array | None
        score_mod: ScoreMod | None
        mask_mod: MaskMod | None
        block_mask: BlockMask | None
        batch_invariant: bool
        q_scale: float | Array | None
        k_scale: float | Array | None
        v_scale: float | Array | None
        out: Array | None
        config: Config | str | None

    class _Training(_Options[Array], total=False):
        dropout: float
        deterministic: bool | None

    class _Dense(_Training[Array], total=False):
        bias: Array | None
        mask: Array | None
        key_range: Array | None

    class _Packed(_Training[Array], total=False):
        max_seqlen_q: SupportsIndex | None
        max_seqlen_k: SupportsIndex | None

    class _Paged(_Options[Array], total=False):
        page_table: Array | None
        key_starts: Array | None
        cu_seqlens_q: Array | None
        check: bool


@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[False] = ..., **_: Unpack[_Dense[Array]]
) -> Array: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], **_: Unpack[_Dense[Array]]
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool, **_: Unpack[_Dense[Array]]
) -> Array | tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *,
    return_lse: bool = ..., return_max_scores: Literal[True], **_: Unpack[_Dense[Array]],
) -> tuple[Array, ...]: ...  # fmt: skip
@overload
def attention(
    q: Array, k: Array, v: Array, *,
    return_lse: bool = ..., return_max_scores: bool, **_: Unpack[_Dense[Array]],
) -> Array | tuple[Array, ...]: ...  # fmt: skip
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: Sequence[SupportsIndex | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    dropout: float = 0.0,
    q_offset: SupportsIndex | Array | None = None,
    key_range: Array | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool = False,
    q_scale: float | Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    key_indices: Array | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    block_mask: BlockMask | None = None,
    return_lse: bool = False,
    return_max_scores: bool = False,
    out: Array | None = None,
    config: Config | str | None = None,
) -> Array | tuple[Array, ...]:
    """Computes ``softmax(scale * q @ k.T) @ v`` for each sequence and head, exactly.

    The arrays are all torch tensors, all NumPy arrays or all CuPy arrays, on one device. q, k and v
    share a dtype: float16 or bfloat16, or on the CPU also float32. Any strides will do. On a GPU
    head dims go up to 512, and the work is queued on the current stream. With torch tensors,
    gradients flow from the output and the log-sum-exp to q, k, v, the bias, the sinks and the
    tensors that ``score_mod`` captures.

    In latent attention v is a view of the first columns of k, and such a pair is read once. Its
    head dim may be up to 576, though a GPU has no gradients beyond 512.

    For inference, k and v may both be float8_e4m3fn. If q is too, the output is bfloat16, or has
    the 16-bit dtype of ``out``. Such a call takes no dropout and has no gradients.

    Query ``i`` stands at position ``p = i + q_offset``. Its score for key ``j`` is scaled, capped,
    lowered by ALiBi, biased, passed through ``score_mod`` and masked, in that order.

    Args:
        q: Queries, (batch, seq_q, heads, dim).
        k: Keys, (batch, seq_k, kv_heads, dim). Query head ``h`` reads head
            ``h // (heads // kv_heads)``.
        v: Values, (batch, seq_k, kv_heads, dim_v).
        causal: Keeps the keys ``j <= p``.
        window: ``(left, right)`` keeps ``p - left <= j <= p + right``. None is an unbounded side.
        scale: Any finite number. The default is ``dim ** -0.5``.
        softcap: Turns a score into ``softcap * tanh(score / softcap)``.
        alibi_slopes: Floats, (heads,) or (batch, heads). Subtracts ``slope * abs(p - j)``.
        sinks: Floats, (heads,): a logit that joins only the softmax's denominator.
        bias: Floats that broadcast to (batch, heads, seq_q, seq_k) and are added to the scores.
        mask: Booleans that broadcast likewise. True keeps.
        dropout: The chance that an attention probability is zeroed; the others are scaled up.
            The mask follows the framework's global generator.
        q_offset: An integer, or int32 or int64 of shape () or (batch,). The default is
            ``seq_k - seq_q``.
        key_range: int32 or int64, (batch, 2). Keeps ``start <= j < end`` and moves no position.
        deterministic: Whether the gradients must have the same bits on every run. None follows
            ``torch.are_deterministic_algorithms_enabled()``.
        batch_invariant: Gives a query row's output and log-sum-exp the same bits in training, in
            any batch, in any chunk of a prefill and in decoding. It is somewhat slower.
        q_scale: For a float8_e4m3fn q, whose values are the stored ones times this. It is a number,
            or float32 that broadcasts to (batch, kv_heads), and is finite and 0 or more.
            The default is 1.
        k_scale: The same for k.
        v_scale: The same for v.
        key_indices: int32 or int64, (batch, seq_q, top_k): the keys that each query may see, in all
            heads. A negative entry is skipped, and a repeated one counts again. One past the
            sequence's end is an error on the CPU, and gives NaN on a GPU. It is for inference only.
        score_mod: ``score_mod(score, b, h, p, j)`` gives the new score of sequence ``b`` and query
            head ``h``. It is traced in each call, and compiled into the kernel. It may index
            tensors, and NumPy or CuPy arrays that ``tileattn.captured`` wraps.
        mask_mod: ``mask_mod(b, h, p, j)`` is such a function too. True keeps, and blocks that are
            wholly hidden are skipped.
        block_mask: In place of ``mask_mod``: one that was worked out before, or a table of blocks.
        return_lse: Also return each row's log-sum-exp: float32, (batch, heads, seq_q).
        return_max_scores: Also return, last, each row's largest score after the masks. It is
            shaped like the log-sum-exp, and has no gradient. Sinks and dropout play no part.
        out: Where to write the result. It must not overlap an input, and rules out gradients.
        config: The GPU kernel to run: a ``Config``, its short form or a family's name.

    Returns:
        ``out``, or else a new contiguous array, (batch, seq_q, heads, dim_v); with ``return_lse``,
        the pair of that and the log-sum-exp. A row that sees no key gives 0 and -inf, or its sink.
        Its largest score is -inf.

    Raises:
        TypeError, ValueError: An argument is not accepted. Nothing has been written.
        RuntimeError: The driver, the compiler or the GPU failed.
    """
    values = (
        DENSE, q, k, v, causal, window, scale, softcap, alibi_slopes, sinks, bias, mask, dropout,
        q_offset, key_range, deterministic, batch_invariant, q_scale, k_scale, v_scale, key_indices,
        score_mod, mask_mod, block_mask, return_lse, return_max_scores, out, config,
    )  # fmt: skip
    result: Array | tuple[Array, ...] = dispatch(_ATTENTION, q, values)
    return result


@overload
def attention_varlen(
    q: Array, k: Array, v: Array, cu_seqlens_q: Array, cu_seqlens_k: Array, *,
    return_lse: Literal[False] = ..., **_: Unpack[_Packed[Array]],
) -> Array: ...  # fmt: skip
@overload
def attention_varlen(
    q: Array, k: Array, v: Array, cu_seqlens_q: Array, cu_seqlens_k: Array, *,
    return_lse: Literal[True], **_: Unpack[_Packed[Array]],
) -> tuple[Array, Array]: ...  # fmt: skip
@overload
def attention_varlen(
    q: Array, k: Array, v: Array, cu_seqlens_q: Array, cu_seqlens_k: Array, *,
    return_lse: bool, **_: Unpack[_Packed[Array]],
) -> Array | tuple[Array, Array]: ...  # fmt: skip
@overload
def attention_varlen(
    q: Array, k: Array, v: Array, cu_seqlens_q: Array, cu_seqlens_k: Array, *,
    return_lse: bool = ..., return_max_scores: Literal[True], **_: Unpack[_Packed[Array]],
) -> tuple[Array, ...]: ...  # fmt: skip
@overload
def attention_varlen(
    q: Array, k: Array, v: Array, cu_seqlens_q: Array, cu_seqlens_k: Array, *,
    return_lse: bool = ..., return_max_scores: bool, **_: Unpack[_Packed[Array]],
) -> Array | tuple[Array, ...]: ...  # fmt: skip
def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    max_seqlen_q: SupportsIndex | None = None,
    max_seqlen_k: SupportsIndex | None = None,
    causal: bool = False,
    window: Sequence[SupportsIndex | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    q_offset: SupportsIndex | Array | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool = False,
    q_scale: float | Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    key_indices: Array | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    block_mask: BlockMask | None = None,
    return_lse: bool = False,
    return_max_scores: bool = False,
    out: Array | None = None,
    config: Config | str | None = None,
) -> Array | tuple[Array, ...]:
    """``attention`` on sequences of different lengths that are packed one after another.

    The options are those of ``attention``, and positions count from each sequence's start.

    Args:
        q: Queries, (total_q, heads, dim).
        k: Keys, (total_k, kv_heads, dim).
        v: Values, (total_k, kv_heads, dim_v).
        cu_seqlens_q: int32 or int64, (batch + 1,), on the device of q. Sequence ``s`` has the
            queries from entry ``s`` up to entry ``s + 1``.
        cu_seqlens_k: The same for keys and values.
        max_seqlen_q: The most queries in a sequence: a hint, which if wrong only costs time.
        max_seqlen_k: The same for keys.
        key_indices: (total_q, top_k). They count from the first key of the query's sequence.

    Returns:
        The output, (total_q, heads, dim_v); with ``return_lse`` also the log-sum-exp,
        (heads, total_q). A row that belongs to no sequence is one that sees no key.
    """
    values = (
        PACKED, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window,
        scale, softcap, alibi_slopes, sinks, dropout, q_offset, deterministic, batch_invariant,
        q_scale, k_scale, v_scale, key_indices, score_mod, mask_mod, block_mask, return_lse,
        return_max_scores, out, config,
    )  # fmt: skip
    result: Array | tuple[Array, ...] = dispatch(_VARLEN, q, values)
    return result


@overload
def attention_paged(
    q: Array, k_cache: Array, v_cache: Array, *, seqlens_k: Array,
    return_lse: Literal[False] = ..., **_: Unpack[_Paged[Array]],
) -> Array: ...  # fmt: skip
@overload
def attention_paged(
    q: Array, k_cache: Array, v_cache: Array, *, seqlens_k: Array,
    return_lse: Literal[True], **_: Unpack[_Paged[Array]],
) -> tuple[Array, Array]: ...  # fmt: skip
@overload
def attention_paged(
    q: Array, k_cache: Array, v_cache: Array, *, seqlens_k: Array,
    return_lse: bool, **_: Unpack[_Paged[Array]],
) -> Array | tuple[Array, Array]: ...  # fmt: skip
@overload
def attention_paged(
    q: Array, k_cache: Array, v_cache: Array, *, seqlens_k: Array,
    return_lse: bool = ..., return_max_scores: Literal[True], **_: Unpack[_Paged[Array]],
) -> tuple[Array, ...]: ...  # fmt: skip
@overload
def attention_paged(
    q: Array, k_cache: Array, v_cache: Array, *, seqlens_k: Array,
    return_lse: bool = ..., return_max_scores: bool, **_: Unpack[_Paged[Array]],
) -> Array | tuple[Array, ...]: ...  # fmt: skip
def attention_paged(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    *,
    seqlens_k: Array,
    page_table: Array | None = None,
    cu_seqlens_q: Array | None = None,
    key_starts: Array | None = None,
    batch_invariant: bool = False,
    causal: bool = False,
    window: Sequence[SupportsIndex | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    q_offset: SupportsIndex | Array | None = None,
    q_scale: float | Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    key_indices: Array | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    block_mask: BlockMask | None = None,
    return_lse: bool = False,
    return_max_scores: bool = False,
    out: Array | None = None,
    config: Config | str | None = None,
    check: bool = False,
) -> Array | tuple[Array, ...]:
    """``attention`` of each request's last tokens over its KV cache, for inference only.

    The other options are those of ``attention``. Lengths and page numbers are read on the device,
    so one CUDA graph serves as they change. A cache is never copied: its last axis must be
    contiguous; on a GPU its rows must start on 16-byte boundaries, with a head dim divisible by 8,
    or by 16 for float8_e4m3fn.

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
        key_starts: int32 or int64, (batch,): each request's rows of left padding, which are never
            read. ``seqlens_k`` includes them, and positions count from the first key after them.
        batch_invariant: As in ``attention``, whose bits it then gives.
        key_indices: Positions in the request, shaped as q but with top_k for its last two axes.
        check: Waits for the stream, and refuses a length, page, offset, index or scale that is out
            of range.

    Returns:
        The output, shaped as q but with dim_v; with ``return_lse`` also the log-sum-exp,
        (batch, heads, seq_q) or (heads, total_q).

    Raises:
        TypeError, ValueError: An argument is not accepted. Nothing has been written.
        RuntimeError: The driver, the compiler or the GPU failed.
    """
    if v_cache is None:
        raise TypeError("v_cache is None; for a latent cache, pass k_cache[..., :dim_v]")
    values = (
        PAGED, q, k_cache, v_cache, seqlens_k, page_table, cu_seqlens_q, key_starts,
        batch_invariant, causal, window, scale, softcap, alibi_slopes, sinks, q_offset, q_scale,
        k_scale, v_scale, key_indices, score_mod, mask_mod, block_mask, return_lse,
        return_max_scores, out, config, check,
    )  # fmt: skip
    result: Array | tuple[Array, ...] = dispatch(_PAGED, q, values)
    return result


def append_kv(
    k_cache: Array,
    v_cache: Array | None,
    k: Array,
    v: Array | None,
    *,
    seqlens_k: Array | None = None,
    page_table: Array | None = None,
    cu_seqlens: Array | None = None,
    slots: Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    rotary_interleaved: bool = False,
    check: bool = False,
) -> None:
    """Writes k and v to each request's last positions in the caches, or to ``slots``.

    It is for inference only. It changes no length, and leaves out a token that has no place in the
    caches. k and v have the dtype of the caches, unless those are float8_e4m3fn: tokens of another
    dtype are then divided by their scale, rounded to nearest and saturated at 448.

    Args:
        k_cache: As in ``attention_paged``.
        v_cache: As in ``attention_paged``, or None if the values are a part of the keys.
        k: New keys, (batch, seq, kv_heads, dim) or, with ``cu_seqlens`` or ``slots``,
            (total, kv_heads, dim).
        v: New values, likewise with dim_v, or None with ``v_cache``.
        seqlens_k: int32 or int64, (batch,): each request's keys, the new ones included.
        page_table: As in ``attention_paged``.
        cu_seqlens: int32 or int64, (batch + 1,). Request ``r`` has the tokens from entry ``r`` up
            to entry ``r + 1``.
        slots: int32 or int64, (total,), in place of the three above and without RoPE. A token goes
            to row ``slot % page_size`` of page ``slot // page_size``. A negative slot is skipped.
        k_scale: As in ``attention``, for keys that are quantised. With ``slots`` it has no batch.
        v_scale: The same for values.
        rotary_cos: (positions, n), in float32 or the dtype of k. RoPE rotates the first ``2 * n``
            elements of a key by the angles of its position, before any quantising.
        rotary_sin: Likewise. Give both or neither.
        rotary_interleaved: Whether the rotated pairs are neighbours, not ``n`` apart.
        check: Waits for the stream, and refuses a length, page, offset, slot or scale that is out
            of range.

    Raises:
        TypeError, ValueError: An argument is not accepted. Nothing has been written.
        RuntimeError: The driver, the compiler or the GPU failed.
    """
    if type(rotary_interleaved) is not bool or type(check) is not bool:
        rotary_interleaved = as_bool("rotary_interleaved", rotary_interleaved)
        check = as_bool("check", check)
    if (v_cache is None) != (v is None):
        raise TypeError("only one of v_cache and v is None, but it must be both or neither")
    if (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("only one of rotary_cos and rotary_sin is given, but it must be both")
    if slots is None:
        if seqlens_k is None:
            raise refusal(TypeError, "seqlens_k", " is None, but it or ", "slots", " must be given")
    elif seqlens_k is not None or page_table is not None or cu_seqlens is not None:
        others = {"seqlens_k": seqlens_k, "page_table": page_table, "cu_seqlens": cu_seqlens}
        name = next(name for name, value in others.items() if value is not None)
        raise refusal(ValueError, name, " is given, but ", "slots", " alone place the tokens")
    values = (
        k_cache, v_cache, k, v, rotary_cos, rotary_sin, rotary_interleaved, seqlens_k, page_table,
        cu_seqlens, check, slots, k_scale, v_scale,
    )  # fmt: skip
    dispatch(_APPEND, k_cache, values)


def _attention_operation(function: Callable[..., Any], field_names: dict[str, str]) -> Operation:
    """`function` passes its kind and then its parameters. A dict of them would take too long."""
    fields = {name: field for field, name in field_names.items()}
    names = ["kind", *(fields.get(name, name) for name in inspect.signature(function).parameters)]
    shortcut = _core.Signature(names).attend_outside_modes
    return Operation("attention", "q", Signature(Call, names), shortcut)


_ATTENTION = _attention_operation(attention, {})
_VARLEN = _attention_operation(attention_varlen, {})
_PAGED = _attention_operation(attention_paged, PAGED_NAMES)
_APPEND = Operation("append_kv", "k_cache", Signature(Append), _core.append_outside_modes)
