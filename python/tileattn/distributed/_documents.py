"""Documents that are packed into the sharded sequence. Only the device knows where they lie."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileattn._ops.call import PACKED, Call
from tileattn._ops.torch import eager, inputs
from tileattn.distributed._layout import Layout
from tileattn.distributed._schedule import Block


class Packing(NamedTuple):
    """The options of `attention_varlen` that keep the documents of one kernel call apart."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    q_offset: Tensor | None = None

    def applied_to(self, call: Call) -> Call:
        """The packed form of a dense call with a batch of one."""
        q, k, v = (tensor.squeeze(0) for tensor in (call.q, call.k, call.v))
        return call._replace(kind=PACKED, q=q, k=k, v=v, **self._asdict())


class Documents(NamedTuple):
    offsets: Tensor  # in the whole sequence
    longest: int | None  # a hint

    @classmethod
    def checked(cls, cu_seqlens: Tensor, max_seqlen: int | None, q: Tensor) -> Documents:
        inputs.check_tensor("cu_seqlens", cu_seqlens)
        if cu_seqlens.dtype not in (torch.int32, torch.int64):
            raise TypeError(
                f"cu_seqlens has dtype {cu_seqlens.dtype}, but it must be int32 or int64"
            )
        if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2:
            raise ValueError(
                f"cu_seqlens has shape {tuple(cu_seqlens.shape)}, but it must be (documents + 1,) "
                "with at least one document"
            )
        if cu_seqlens.device != q.device:
            raise ValueError(f"cu_seqlens is on {cu_seqlens.device}, but q is on {q.device}")
        if len(q) != 1:
            raise ValueError(
                f"q has a batch of {len(q)}, but with cu_seqlens it must be 1; "
                "pack all documents into one sequence before you shard it"
            )
        return cls(cu_seqlens, max_seqlen)

    def of_whole(self) -> Packing:
        return Packing(self.offsets, self.offsets, self.longest, self.longest)

    def of_shards(self, layout: Layout, tokens: int) -> list[Documents]:
        """For each rank. A shard keeps its tokens in order, so each document is one run of them."""
        size = tokens // layout.chunks_per_rank
        offsets = _without_tail(self.offsets).clamp(min=0)
        starts = torch.arange(0, layout.chunk_count * size, size, device=offsets.device)
        in_chunks = (offsets - starts.unsqueeze(1)).clamp(0, size)
        shards = in_chunks[: layout.ranks]
        if layout.chunks_per_rank == 2:
            shards = shards + in_chunks[layout.ranks :].flip(0)
        return [Documents(shard, self.longest) for shard in shards]

    def within(self, span: slice) -> Documents:
        """Those outside the span become empty, so all keep their numbers."""
        length = span.stop - span.start
        longest = None if self.longest is None else min(self.longest, length)
        return Documents((self.offsets - span.start).clamp_(0, length), longest)


def packing_of(block: Block, reader: Documents, owner: Documents) -> Packing:
    """For the shards of the ranks that hold the block's rows and its keys."""
    rows = reader.within(block.rows)
    if block.is_diagonal:
        return rows.of_whole()
    keys = owner.within(block.keys)
    # Positions now count from each document's first row and key, but distances must not change.
    q_offset = rows.offsets[:-1] - keys.offsets[:-1] + block.q_offset
    return Packing(rows.offsets, keys.offsets, rows.longest, keys.longest, q_offset)


def attend_locally(call: Call, documents: Documents | None) -> Any:
    """For a rank that has the whole sequence."""
    if documents is None:
        return eager.attention(call)
    results = eager.attention(documents.of_whole().applied_to(call))
    return tuple(x.unsqueeze(0) for x in results) if call.return_lse else results.unsqueeze(0)


def _without_tail(offsets: Tensor) -> Tensor:
    """Empties the documents from the first decrease on, which clamping to a shard could hide."""
    has_ended = (offsets < offsets.cummax(0).values).cumsum(0) > 0
    return torch.where(has_ended, offsets[0], offsets).cummax(0).values
