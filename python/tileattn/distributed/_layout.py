"""Which tokens each rank holds."""

from __future__ import annotations

import reprlib
from typing import Literal, NamedTuple

LayoutName = Literal["zigzag", "contiguous"]


class Layout(NamedTuple):
    """A sequence cut into equal chunks, which are numbered from its start."""

    ranks: int
    chunks_per_rank: int

    @classmethod
    def named(cls, name: object, ranks: int) -> Layout:
        if name not in ("zigzag", "contiguous"):
            raise ValueError(
                f"layout is {reprlib.repr(name)}, but it must be 'zigzag' or 'contiguous'"
            )
        return cls(ranks, 2 if name == "zigzag" else 1)

    @property
    def chunk_count(self) -> int:
        return self.ranks * self.chunks_per_rank

    def chunks_of(self, rank: int) -> tuple[int, ...]:
        """An early chunk and its mirror image see as many causal keys as any other such pair."""
        return (rank, self.chunk_count - 1 - rank)[: self.chunks_per_rank]

    def chunks_by_rank(self) -> list[int]:
        return [chunk for rank in range(self.ranks) for chunk in self.chunks_of(rank)]

    def places(self) -> list[int]:
        """Where each chunk stands in `chunks_by_rank`."""
        return sorted(range(self.chunk_count), key=self.chunks_by_rank().__getitem__)

    def check_shard(self, name: str, tokens: int) -> None:
        if tokens % self.chunks_per_rank:
            raise ValueError(
                f"{name} has {tokens} tokens on this rank, but the zigzag layout needs an even "
                "number; pad the sequence, or use layout='contiguous' throughout"
            )
