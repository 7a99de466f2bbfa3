"""The public attention functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, Literal, SupportsIndex, overload

from tileattn._arrays.base import Array
from tileattn._core import Config
from tileattn._ops.arguments import as_bool
from tileattn._ops.dispatch import attend

if TYPE_CHECKING:
    from typing_extensions import TypedDict, Unpack

    class _Options(TypedDict, Generic[Array], total=False):
        causal: bool
        window: Sequence[SupportsIndex | None] | None
        scale: float | None
        softcap: float | None
        alibi_slopes: Array | None
        sinks: Array | None
        dropout: float
        q_offset: SupportsIndex | Array | None
        deterministic: bool | None
        out: Array | None
        config: Config | str | None

    class _Dense(_Options[Array], total=False):
        bias: Array | None
        mask: Array | None
        key_range: Array | None

    class _Packed(_Options[Array], total=False):
        max_seqlen_q: SupportsIndex | None
        max_seqlen_k: SupportsIndex | None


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
    return_lse: bool = False,
    out: Array | None = None,
    config: Config | str | None = None,
) -> Array | tuple[Array, Array]:
    """Computes ``softmax(scale * q @ k.T) @ v`` for each sample and head, exactly.

    The arrays are all torch tensors, all NumPy arrays or all CuPy arrays, on one device. q, k and v
    share a dtype: float16 or bfloat16, or on the CPU also float32. Any strides will do. On a GPU
    head dims go up to 512, and the work is queued on the current stream. With torch tensors,
    gradients flow from the output and the log-sum-exp to q, k, v, the bias and the sinks.

    Query ``i`` stands at position ``p = i + q_offset``. Its score for key ``j`` is scaled, capped,
    lowered by ALiBi, biased and masked, in that order.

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
        dropout: The probability that a weight is zeroed; the others are scaled up. The mask
            follows the framework's global generator.
        q_offset: An integer, or int32 or int64 of shape () or (batch,). The default is
            ``seq_k - seq_q``.
        key_range: int32 or int64, (batch, 2). Keeps ``start <= j < end`` and moves no position.
        deterministic: Whether the gradients must have the same bits on every run. None follows
            ``torch.are_deterministic_algorithms_enabled()``.
        return_lse: Also return each row's log-sum-exp: float32, (batch, heads, seq_q).
        out: Where to write the result. It must not overlap an input, and rules out gradients.
        config: The GPU kernel to run: a ``Config``, its short form or a family's name.

    Returns:
        ``out``, or else a new contiguous array, (batch, seq_q, heads, dim_v); with ``return_lse``,
        the pair of that and the log-sum-exp. A row that sees no key gives 0 and -inf, or its sink.

    Raises:
        TypeError, ValueError: An argument is not accepted. Nothing has been written.
        RuntimeError: The driver, the compiler or the GPU failed.
    """
    # Host time counts here, so common arguments pass without a function call.
    if type(causal) is not bool or type(return_lse) is not bool:
        causal, return_lse = as_bool("causal", causal), as_bool("return_lse", return_lse)
    if deterministic is not None:
        deterministic = as_bool("deterministic", deterministic)
    call = (
        q, k, v, bias, sinks, alibi_slopes, mask, key_range, None, None, None, q_offset,
        causal, window, scale, softcap, dropout, deterministic, config, False, None, None,
        return_lse, out, False,
    )  # fmt: skip
    result: Array | tuple[Array, Array] = attend(call)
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
    return_lse: bool = False,
    out: Array | None = None,
    config: Config | str | None = None,
) -> Array | tuple[Array, Array]:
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

    Returns:
        The output, (total_q, heads, dim_v); with ``return_lse`` also the log-sum-exp,
        (heads, total_q). A row that belongs to no sequence is one that sees no key.
    """
    if type(causal) is not bool or type(return_lse) is not bool:
        causal, return_lse = as_bool("causal", causal), as_bool("return_lse", return_lse)
    if deterministic is not None:
        deterministic = as_bool("deterministic", deterministic)
    call = (
        q, k, v, None, sinks, alibi_slopes, None, None, cu_seqlens_q, cu_seqlens_k, None, q_offset,
        causal, window, scale, softcap, dropout, deterministic, config, True, max_seqlen_q,
        max_seqlen_k, return_lse, out, False,
    )  # fmt: skip
    result: Array | tuple[Array, Array] = attend(call)
    return result
