"""The public attention functions over a sharded sequence, and their checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, overload

import torch
import torch.distributed as dist
from torch import Tensor

from tileattn._arrays.torch_tensors import FRAMEWORK
from tileattn._core import Config
from tileattn._ops.call import Call
from tileattn._ops.staging import StagedCall
from tileattn._ops.torch import eager, inputs
from tileattn.distributed import _ring, _ulysses
from tileattn.distributed._group import Group
from tileattn.distributed._layout import Layout, LayoutName

if TYPE_CHECKING:
    from typing_extensions import TypedDict, Unpack

    class _Options(TypedDict, total=False):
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
) -> Tensor | tuple[Tensor, Tensor]:
    """``tileattn.attention`` over a sharded sequence, by passing keys and values round the ranks.

    Every rank of the group calls it with the same shapes and options, and later runs the backward.
    The options are those of ``tileattn.attention``, and positions are those in the whole sequence.

    Args:
        q: This rank's queries, (batch, local_seq, heads, dim).
        k: Its keys, (batch, local_seq, kv_heads, dim).
        v: Its values, (batch, local_seq, kv_heads, dim_v).
        sinks: (heads,), equal on all ranks. Their gradient is this rank's share: as for any
            replicated parameter, the whole is the sum over the ranks.
        layout: How the sequence was sharded; see ``shard``. "zigzag" balances causal work.
        group: The ranks that share the sequence. None is the default group.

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
    result: Tensor | tuple[Tensor, Tensor] = _attend(_ring.attend, call, layout, group)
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
) -> Tensor | tuple[Tensor, Tensor]:
    """``tileattn.attention`` over a sharded sequence, by giving each rank some whole heads.

    Arguments and results are those of ``ring_attention``. The query heads must be a multiple of
    the ranks; the KV heads need not be. The work is balanced in either layout.
    """
    call = Call(
        q, k, v, causal=causal, window=window, scale=scale, softcap=softcap,
        alibi_slopes=alibi_slopes, sinks=sinks, deterministic=deterministic,
        return_lse=return_lse, config=config,
    )  # fmt: skip
    result: Tensor | tuple[Tensor, Tensor] = _attend(_ulysses.attend, call, layout, group)
    return result


def _attend(
    method: Callable[[Call, Group, Layout], Any],
    call: Call,
    layout: LayoutName,
    group: dist.ProcessGroup | None,
) -> Any:
    if torch.compiler.is_dynamo_compiling():
        untraced: Any = torch.compiler.disable
        return untraced(_attend)(method, call, layout, group)
    peers = Group(group)
    cut = Layout.named(layout, peers.size)
    call = _checked(call)
    cut.check_shard("q", call.q.shape[1])
    peers.check_carries("q", call.q)
    return eager.attention(call) if peers.size == 1 else method(call, peers, cut)


def _checked(call: Call) -> Call:
    """A kernel's own refusal would come too late, with transfers under way."""
    inputs.check_tensor("q", call.q)
    inputs.refuse_fp8("k", call.k, "tileattn.distributed")
    inputs.refuse_missing_gradients(call)
    call = inputs.under_autocast(call)
    StagedCall(FRAMEWORK, call)  # all checks of tileattn.attention

    if call.k.shape[1] != call.q.shape[1]:
        raise ValueError(
            f"k has {call.k.shape[1]} tokens on this rank, but it must have the "
            f"{call.q.shape[1]} of q: both are shards of one sequence"
        )
    if call.q.numel() == 0:
        raise ValueError(f"q has shape {tuple(call.q.shape)}, but a shard must not be empty")
    return call
