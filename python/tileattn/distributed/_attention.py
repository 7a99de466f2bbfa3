"""The public attention functions over a sharded sequence, and their checks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, overload

import torch
import torch.distributed as dist
from torch import Tensor

from tileattn._arguments import as_int
from tileattn._arrays.torch_tensors import FRAMEWORK
from tileattn._core import Config
from tileattn._ops.call import Call
from tileattn._ops.staging import StagedCall
from tileattn._ops.torch import inputs
from tileattn.distributed import _ring, _ulysses
from tileattn.distributed._documents import Documents, attend_locally
from tileattn.distributed._group import Group
from tileattn.distributed._layout import Layout, LayoutName

if TYPE_CHECKING:
    from typing_extensions import TypedDict, Unpack

    class _Options(TypedDict, total=False):
        cu_seqlens: Tensor | None
        max_seqlen: SupportsIndex | None
        causal: bool
        window: Sequence[SupportsIndex | None] | None
        scale: float | None
        softcap: float | None
        alibi_slopes: Tensor | None
        sinks: Tensor | None
        deterministic: bool | None
        config: Config | str | None
        layout: LayoutName
        group: dist.ProcessGroup | None
        reserved_sms: SupportsIndex


# NCCL runs a thread block for each channel, and gives a peer behind a 400 Gb/s NIC four channels.
# A rank has two peers at a time.
_RESERVED_SMS = 8


@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = ..., **_: Unpack[_Options]
) -> Tensor: ...
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **_: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **_: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    max_seqlen: SupportsIndex | None = None,
    causal: bool = False,
    window: Sequence[SupportsIndex | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
    config: Config | str | None = None,
    layout: LayoutName = "zigzag",
    group: dist.ProcessGroup | None = None,
    reserved_sms: SupportsIndex = _RESERVED_SMS,
) -> Tensor | tuple[Tensor, Tensor]:
    """``tileattn.attention`` over a sharded sequence, by passing keys and values round the ranks.

    Every rank of the group calls it with the same shapes and options, and later runs the backward.
    The options are those of ``tileattn.attention``, and positions are those in the whole sequence.

    Args:
        q: This rank's queries, (batch, local_seq, heads, dim).
        k: Its keys, (batch, local_seq, kv_heads, dim).
        v: Its values, (batch, local_seq, kv_heads, dim_v).
        cu_seqlens: The offsets of documents that are packed into the whole sequence, as
            ``tileattn.attention_varlen`` takes them, equal on all ranks. The batch must be 1.
        max_seqlen: The most tokens in a document: a hint, which if wrong only costs time.
        sinks: (heads,), equal on all ranks. Their gradient is this rank's share: as for any
            replicated parameter, the whole is the sum over the ranks.
        layout: How the sequence was sharded; see ``shard``. "zigzag" balances causal work.
        group: The ranks that share the sequence. None is the default group.
        reserved_sms: How many SMs the kernels leave to NCCL while a transfer is in flight, so that
            the two overlap. Its effect has never been measured.

    Returns:
        The output of this rank's queries, (batch, local_seq, heads, dim_v); with ``return_lse``
        also their log-sum-exp, (batch, heads, local_seq).

    Raises:
        TypeError, ValueError: An argument is not accepted. Nothing has been sent.
    """
    call = Call(
        q, k, v, causal=causal, window=window, scale=scale, softcap=softcap,
        alibi_slopes=alibi_slopes, sinks=sinks, deterministic=deterministic,
        return_lse=return_lse, config=config,
    )  # fmt: skip
    method = functools.partial(_ring.attend, reserved_sms=_as_count("reserved_sms", reserved_sms))
    result: Tensor | tuple[Tensor, Tensor] = _attend(
        method, call, cu_seqlens, max_seqlen, layout, group
    )
    return result


@overload
def ulysses_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = ..., **_: Unpack[_Options]
) -> Tensor: ...
@overload
def ulysses_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **_: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
@overload
def ulysses_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **_: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    max_seqlen: SupportsIndex | None = None,
    causal: bool = False,
    window: Sequence[SupportsIndex | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
    config: Config | str | None = None,
    layout: LayoutName = "zigzag",
    group: dist.ProcessGroup | None = None,
    reserved_sms: SupportsIndex = _RESERVED_SMS,
) -> Tensor | tuple[Tensor, Tensor]:
    """``tileattn.attention`` over a sharded sequence, by giving each rank some whole heads.

    Arguments and results are those of ``ring_attention``. The query heads must be a multiple of
    the ranks; the KV heads need not be. The work is balanced in either layout. No kernel runs
    beside a transfer, so ``reserved_sms`` has no effect.
    """
    call = Call(
        q, k, v, causal=causal, window=window, scale=scale, softcap=softcap,
        alibi_slopes=alibi_slopes, sinks=sinks, deterministic=deterministic,
        return_lse=return_lse, config=config,
    )  # fmt: skip
    _as_count("reserved_sms", reserved_sms)
    result: Tensor | tuple[Tensor, Tensor] = _attend(
        _ulysses.attend, call, cu_seqlens, max_seqlen, layout, group
    )
    return result


def _attend(
    method: Callable[[Call, Group, Layout, Documents | None], Any],
    call: Call,
    cu_seqlens: Tensor | None,
    max_seqlen: object,
    layout: LayoutName,
    group: dist.ProcessGroup | None,
) -> Any:
    if torch.compiler.is_dynamo_compiling():
        untraced: Any = torch.compiler.disable
        return untraced(_attend)(method, call, cu_seqlens, max_seqlen, layout, group)
    peers = Group(group)
    cut = Layout.named(layout, peers.size)
    call, documents = _checked(call, cu_seqlens, max_seqlen)
    cut.check_shard("q", call.q.shape[1])
    peers.check_carries("q", call.q)
    return (
        attend_locally(call, documents) if peers.size == 1 else method(call, peers, cut, documents)
    )


def _as_count(name: str, value: object) -> int:
    if (count := as_int(name, value)) < 0:
        raise ValueError(f"{name} is {count}, but it must be 0 or more")
    return count


def _checked(
    call: Call, cu_seqlens: Tensor | None, max_seqlen: object
) -> tuple[Call, Documents | None]:
    """A kernel's own refusal would come too late, with transfers under way."""
    inputs.check_tensor("q", call.q)
    inputs.refuse_fp8("k", call.k, "tileattn.distributed")
    inputs.refuse_missing_gradients(call)
    call = inputs.under_autocast(call)
    # All checks of tileattn.attention. Slopes may have a row for each document, so they wait.
    StagedCall(FRAMEWORK, call if cu_seqlens is None else call._replace(alibi_slopes=None))

    if call.k.shape[1] != call.q.shape[1]:
        raise ValueError(
            f"k has {call.k.shape[1]} tokens on this rank, but it must have the "
            f"{call.q.shape[1]} of q: both are shards of one sequence"
        )
    if call.q.numel() == 0:
        raise ValueError(f"q has shape {tuple(call.q.shape)}, but a shard must not be empty")
    if cu_seqlens is None:
        if max_seqlen is not None:
            raise ValueError("max_seqlen is given, but cu_seqlens is not")
        return call, None
    longest = None if max_seqlen is None else _as_count("max_seqlen", max_seqlen)
    documents = Documents.checked(cu_seqlens, longest, call.q)
    if call.alibi_slopes is not None:
        StagedCall(FRAMEWORK, documents.of_whole().applied_to(call))
    return call, documents
