"""Ulysses attention: the ranks trade their share of the tokens for a share of the heads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileattn._ops.call import Call
from tileattn.distributed._documents import Documents, attend_locally
from tileattn.distributed._group import Group
from tileattn.distributed._layout import Layout

_Trade = Callable[[Sequence[Tensor], Group, Layout], tuple[Tensor, ...]]


def attend(call: Call, group: Group, layout: Layout, documents: Documents | None) -> Any:
    heads = call.q.shape[2]
    if heads % group.size:
        raise ValueError(
            f"q has {heads} heads, but ulysses_attention needs a multiple of the {group.size} "
            "ranks; ring_attention takes any number"
        )
    mine = slice(group.rank * heads // group.size, (group.rank + 1) * heads // group.size)
    trade: Any = _Traded.apply
    k, v = (_with_heads_for(group.size, tensor) for tensor in (call.k, call.v))
    q, k, v = trade(_to_heads, _to_tokens, group, layout, call.q, k, v)
    slopes, sinks = (None if x is None else x[..., mine] for x in (call.alibi_slopes, call.sinks))
    call = call._replace(q=q, k=k, v=v, alibi_slopes=slopes, sinks=sinks)
    results = attend_locally(call, documents)
    if not call.return_lse:
        return trade(_to_tokens, _to_heads, group, layout, results)[0]
    out, lse = results
    out, lse = trade(_to_tokens, _to_heads, group, layout, out, lse.mT.unsqueeze(-1))
    return out, lse.squeeze(-1).mT.contiguous()


def _with_heads_for(ranks: int, tensor: Tensor) -> Tensor:
    """Repeats each KV head as few times as it takes to divide them evenly."""
    copies = ranks // math.gcd(ranks, tensor.shape[2])
    return (
        tensor if copies == 1 else tensor.unsqueeze(3).expand(-1, -1, -1, copies, -1).flatten(2, 3)
    )


class _Traded(torch.autograd.Function):
    """One node for all tensors, so that every rank's backward sends them in the same order."""

    @staticmethod
    def forward(
        ctx: Any, there: _Trade, back: _Trade, group: Group, layout: Layout, *tensors: Tensor
    ) -> Any:
        ctx.reverse = (back, there, group, layout)
        return there(tensors, group, layout)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        trade: Any = _Traded.apply
        return (None, None, None, None, *trade(*ctx.reverse, *gradients))


def _to_heads(tensors: Sequence[Tensor], group: Group, layout: Layout) -> tuple[Tensor, ...]:
    """From (batch, local_seq, heads, dim) to (batch, seq, local_heads, dim)."""
    transfers = [group.all_to_all(_as_parcels(tensor, layout)) for tensor in tensors]
    wholes = []
    for transfer in transfers:
        chunks = transfer.wait()[0].flatten(0, 1).unbind()
        wholes.append(torch.cat([chunks[place] for place in layout.places()], dim=1))
    return tuple(wholes)


def _to_tokens(tensors: Sequence[Tensor], group: Group, layout: Layout) -> tuple[Tensor, ...]:
    """The reverse."""
    transfers = []
    for tensor in tensors:
        chunks = tensor.chunk(layout.chunk_count, dim=1)
        parcels = torch.stack([chunks[chunk] for chunk in layout.chunks_by_rank()])
        transfers.append(group.all_to_all(parcels.reshape(group.size, -1, *parcels.shape[1:])))
    shards = []
    for tensor, transfer in zip(tensors, transfers, strict=True):
        batch, tokens, heads, dim = tensor.shape
        shards.append(tensor.new_empty((batch, tokens // group.size, heads * group.size, dim)))
        _as_parcels(shards[-1], layout).copy_(transfer.wait()[0])
    return tuple(shards)


def _as_parcels(shard: Tensor, layout: Layout) -> Tensor:
    """A view: (ranks, chunks_per_rank, batch, chunk_size, local_heads, dim)."""
    batch, _, heads, dim = shard.shape
    split = shard.view(batch, layout.chunks_per_rank, -1, layout.ranks, heads // layout.ranks, dim)
    return split.permute(3, 1, 0, 2, 4, 5)
