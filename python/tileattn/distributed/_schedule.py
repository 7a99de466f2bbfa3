"""Which blocks of the score matrix a rank of the ring computes, and when."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from tileattn.distributed._layout import Layout


class Reach(NamedTuple):
    """How far a query sees to each side. None is unbounded."""

    left: int | None
    right: int | None


class Block(NamedTuple):
    """One kernel call: some of this rank's queries against some of the keys in hand."""

    rows: slice
    keys: slice
    q_offset: int = 0
    is_masked: bool = False
    is_diagonal: bool = False  # these come first, and hold each row exactly once


class Step(NamedTuple):
    """The work on the keys of the rank that is `distance` behind."""

    distance: int
    blocks: tuple[Block, ...]


@functools.lru_cache(maxsize=256)
def steps_of(
    rank: int, layout: Layout, tokens: int, reach: Reach, has_alibi: bool
) -> tuple[Step, ...]:
    """For shards of `tokens`. All ranks get the same distances: those at which any has work."""
    needs_positions = has_alibi or reach not in (Reach(None, None), Reach(None, 0))
    find = _blocks_by_position if needs_positions or layout.chunks_per_rank == 1 else _zigzag_blocks

    def blocks(reader: int, distance: int) -> tuple[Block, ...]:
        return find(reader, (reader - distance) % layout.ranks, layout, tokens, reach)

    return tuple(
        Step(distance, blocks(rank, distance))
        for distance in range(layout.ranks)
        if any(blocks(reader, distance) for reader in range(layout.ranks))
    )


def _zigzag_blocks(
    reader: int, owner: int, layout: Layout, tokens: int, reach: Reach
) -> tuple[Block, ...]:
    """Where only the order of the tokens matters, one call covers both chunks of a shard."""
    both, early, late = slice(0, tokens), slice(0, tokens // 2), slice(tokens // 2, tokens)
    is_causal = reach.right == 0
    if reader == owner or not is_causal:
        return (Block(both, both, is_masked=is_causal, is_diagonal=reader == owner),)
    return (Block(both, early) if owner < reader else Block(late, both),)


def _blocks_by_position(
    reader: int, owner: int, layout: Layout, tokens: int, reach: Reach
) -> tuple[Block, ...]:
    """One for each pair of chunks, cut down to the rows and keys that meet."""
    size = tokens // layout.chunks_per_rank
    left, right = (tokens * layout.ranks if side is None else side for side in reach)
    blocks = []
    for (q_slot, q_chunk), (k_slot, k_chunk) in itertools.product(
        enumerate(layout.chunks_of(reader)), enumerate(layout.chunks_of(owner))
    ):
        lead = (q_chunk - k_chunk) * size  # row i sees the keys from i + lead - left to + right
        rows = range(max(0, -lead - right), min(size, size - lead + left))
        keys = range(max(0, lead - left), min(size, size + lead + right))
        if rows:
            offset = lead + rows.start - keys.start
            is_masked = offset + len(rows) - 1 > left or len(keys) - 1 - offset > right
            in_shards = _moved(rows, q_slot * size), _moved(keys, k_slot * size)
            blocks.append(Block(*in_shards, offset, is_masked, is_diagonal=lead == 0))
    return tuple(sorted(blocks, key=lambda block: not block.is_diagonal))


def _moved(span: range, by: int) -> slice:
    return slice(span.start + by, span.stop + by)
