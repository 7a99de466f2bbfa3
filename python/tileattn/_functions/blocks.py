"""A mask by blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tileattn._arguments import as_int, refusal, wrong_type
from tileattn._functions.tape import Trace
from tileattn._functions.tracing import MaskMod, trace_mask
from tileattn._functions.values import BOOL, kind_for

_PICTURE_SIDE = 16


class BlockMask:
    """Which blocks of scores a mask keeps. ``block_mask`` and ``from_blocks`` make one.

    Attributes:
        keep: Booleans, (batch or 1, heads or 1, query blocks, key blocks): the blocks to visit.
        full: Likewise: those of them that are kept whole. ``mask_mod`` masks the others.
        BLOCK_SIZE: The queries and the keys of a block.
        mask_mod: The function, or None.
        seq_lengths: The (seq_q, seq_k) that it is for, or None for any that the blocks cover.
        q_offset: The offset that it is for, or None for any.
    """

    def __init__(
        self,
        keep: Any,
        full: Any,
        block_size: tuple[int, int],
        mask_mod: MaskMod | None = None,
        seq_lengths: tuple[int, int] | None = None,
        q_offset: int | None = None,
    ) -> None:
        self.keep, self.full, self.BLOCK_SIZE, self.mask_mod = keep, full, block_size, mask_mod
        self.seq_lengths, self.q_offset = seq_lengths, q_offset

    @staticmethod
    def from_blocks(keep: Any, block_size: int | Sequence[int]) -> BlockMask:
        """Keeps whole blocks, which count from each sequence's first query and key.

        Args:
            keep: Booleans, (batch or 1, heads or 1, query blocks, key blocks). They are not
                copied, and are read when a call runs.
            block_size: The queries and the keys of a block, or one number for both.
        """
        if not hasattr(keep, "shape") or not hasattr(keep, "dtype"):
            raise wrong_type("keep", keep, "an array of booleans")
        if kind_for(keep.dtype) != BOOL:
            text = f" has dtype {keep.dtype}, but it must be bool; pass keep != 0"
            raise refusal(TypeError, "keep", text)
        if len(keep.shape) != 4:
            axes = "(batch or 1, heads or 1, query blocks, key blocks)"
            text = f" has shape {tuple(keep.shape)}, but it must be {axes}"
            raise refusal(ValueError, "keep", text)
        return BlockMask(keep, keep, as_block_size("block_size", block_size))

    @property
    def shape(self) -> tuple[int, ...]:
        """(batch or 1, heads or 1, seq_q, seq_k)."""
        batch, heads, rows, columns = self.keep.shape
        covered = rows * self.BLOCK_SIZE[0], columns * self.BLOCK_SIZE[1]
        return (batch, heads, *(self.seq_lengths or covered))

    def numel(self) -> int:
        return math.prod(self.shape)

    def sparsity(self) -> float:
        """The percentage of blocks that are skipped. It waits for the device."""
        count: int = math.prod(self.keep.shape)
        return 100 * (1 - int(self.keep.sum()) / count) if count else 0.0

    def to_dense(self) -> Any:
        """1 for each block that is visited and 0 for the others, as int32."""
        return self.keep.int() if hasattr(self.keep, "int") else self.keep.astype("int32")

    def to(self, device: Any) -> BlockMask:
        """With its torch tensors on that device. Those that mask_mod captures do not move."""
        keep = self.keep.to(device)
        full = keep if self.full is self.keep else self.full.to(device)
        return BlockMask(
            keep, full, self.BLOCK_SIZE, self.mask_mod, self.seq_lengths, self.q_offset
        )

    def __repr__(self) -> str:
        """With a picture of the first sequence's first head. It waits for the device."""
        title = f"BlockMask(shape={self.shape}, sparsity={self.sparsity():.1f}%)"
        if 0 in self.keep.shape:
            return title
        return "\n".join([title, *_picture(self.keep[0, 0], self.full[0, 0])])


def as_block_size(name: str, size: int | Sequence[int]) -> tuple[int, int]:
    sides = [as_int(name, side) for side in (size if isinstance(size, Sequence) else [size] * 2)]
    if len(sides) != 2 or min(sides) < 1:
        text = f" is {size}, but it must be a positive integer or a pair of them"
        raise refusal(ValueError, name, text)
    return sides[0], sides[1]


def trace_blocks(mask: BlockMask, like: Any) -> Trace:
    """That of its function, if any, with the size of a block and the two tables at the end."""
    code, integers, reals, arrays = (
        Trace("", [], [], [])
        if mask.mask_mod is None
        else trace_mask("block_mask", mask.mask_mod, like)
    )
    return Trace(code, [*integers, *mask.BLOCK_SIZE], reals, [*arrays, mask.keep, mask.full])


def _picture(keep: Any, full: Any) -> list[str]:
    """A cell stands for a square of blocks, and is two characters wide to look like one."""
    step = -(-max(keep.shape) // _PICTURE_SIDE)
    whole = keep & full

    def cell(row: int, column: int) -> str:
        square = slice(row, row + step), slice(column, column + step)
        return "██" if whole[square].all() else "░░" if keep[square].any() else "· "

    rows, columns = (range(0, size, step) for size in keep.shape)
    return ["".join(cell(row, column) for column in columns).rstrip() for row in rows]
