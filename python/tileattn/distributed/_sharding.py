"""The public functions that shard a sequence over the ranks and gather it again."""

from __future__ import annotations

import reprlib

import torch
import torch.distributed as dist
from torch import Tensor

from tileattn._ops.torch.inputs import any_requires_grad, check_tensor
from tileattn.distributed._group import Group
from tileattn.distributed._layout import Layout, LayoutName


def shard(
    tensor: Tensor,
    *,
    dim: int = 1,
    layout: LayoutName = "zigzag",
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Returns a copy of this rank's tokens. It is differentiable and does not communicate.

    Args:
        tensor: Anything with an entry for each token of the whole sequence: ids, labels,
            activations. ``shard(torch.arange(seq), dim=0)`` gives this rank's positions.
        dim: The axis of the sequence.
        layout: "zigzag" cuts two chunks for each rank, and gives rank ``r`` the ``r``-th from the
            start and the ``r``-th from the end. "contiguous" cuts one for each, in their order.
        group: The ranks that share the sequence. None is the default group.
    """
    peers = Group(group)
    cut = Layout.named(layout, peers.size)
    tokens = _length(tensor, dim)
    if tokens % cut.chunk_count:
        raise ValueError(
            f"tensor has {tokens} tokens along dim {dim}, but the {layout} layout over "
            f"{peers.size} ranks needs a multiple of {cut.chunk_count}; pad the sequence"
        )
    chunks = tensor.tensor_split(cut.chunk_count, dim)
    return torch.cat([chunks[chunk] for chunk in cut.chunks_of(peers.rank)], dim)


def gather(
    tensor: Tensor,
    *,
    dim: int = 1,
    layout: LayoutName = "zigzag",
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Undoes ``shard``: every rank passes its tokens and gets the whole sequence, in order.

    It has no gradient. Compute a loss from each rank's own tokens.
    """
    peers = Group(group)
    cut = Layout.named(layout, peers.size)
    cut.check_shard("tensor", _length(tensor, dim))
    peers.check_carries("tensor", tensor)
    if any_requires_grad([tensor]):
        raise ValueError(
            "tensor requires grad, but gather has no gradient; pass tensor.detach(), and compute "
            "a loss from each rank's own tokens"
        )
    shards = peers.all_gather(tensor).wait()
    chunks = [chunk for part in shards for chunk in part.tensor_split(cut.chunks_per_rank, dim)]
    return torch.cat([chunks[place] for place in cut.places()], dim)


def _length(tensor: Tensor, dim: object) -> int:
    check_tensor("tensor", tensor)
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"dim is {reprlib.repr(dim)}, but it must be an integer")
    if not -tensor.dim() <= dim < tensor.dim():
        raise ValueError(f"dim is {dim}, but tensor has shape {tuple(tensor.shape)}")
    return int(tensor.shape[dim])
