"""A mask by blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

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
        self._asked_size = block_size  # create_block_mask may be asked for another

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
        return self._with_tables(lambda table: table.to(device))

    def __getitem__(self, index: Any) -> BlockMask:
        """Picks sequences, heads and blocks of queries, and keeps all axes.

        As in PyTorch, set the result's ``mask_mod`` and ``seq_lengths`` for the picked part.
        """
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > 3 or any(part is None or part is Ellipsis for part in parts):
            raise IndexError("a BlockMask takes an index for batch, heads and query blocks at most")
        if len(parts) == 3 and self._asked_size[0] != self.BLOCK_SIZE[0]:
            raise IndexError(
                f"this BlockMask has blocks of {self.BLOCK_SIZE[0]} queries, not the BLOCK_SIZE "
                "that was asked for; to pick blocks, leave that out or use PyTorch's mask"
            )
        mask = self._with_tables(lambda table: _picked(table, parts))
        mask.mask_mod = None if self.mask_mod is None else _unset_mask_mod
        return mask

    def _adjust(self, seq_q: int, seq_k: int) -> BlockMask:
        """For the first queries and keys. PyTorch's errors recommend it by this name."""
        if seq_q > self.shape[2] or seq_k > self.shape[3]:
            raise ValueError(f"a BlockMask of shape {self.shape} cannot grow to {(seq_q, seq_k)}")
        rows, columns = -(-seq_q // self.BLOCK_SIZE[0]), -(-seq_k // self.BLOCK_SIZE[1])
        mask = self._with_tables(lambda table: table[:, :, :rows, :columns])
        mask.seq_lengths = seq_q, seq_k
        return mask

    def _with_tables(self, change: Callable[[Any], Any]) -> BlockMask:
        keep = change(self.keep)
        full = keep if self.full is self.keep else change(self.full)
        mask = BlockMask(
            keep, full, self.BLOCK_SIZE, self.mask_mod, self.seq_lengths, self.q_offset
        )
        mask._asked_size = self._asked_size
        return mask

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


def trace_function(mask: BlockMask, like: Any) -> Trace:
    """Empty if it has none."""
    if mask.mask_mod is None:
        return Trace("", [], [], [])
    return trace_mask("block_mask", mask.mask_mod, like)


def with_tables(function: Trace, mask: BlockMask) -> Trace:
    """A BlockMask's trace has the size of a block and the two tables at the end."""
    code, integers, reals, arrays = function
    return Trace(code, [*integers, *mask.BLOCK_SIZE], reals, [*arrays, mask.keep, mask.full])


def _picked(table: Any, parts: Sequence[Any]) -> Any:
    for axis, part in enumerate(parts):
        before = (slice(None),) * axis
        table = table[(*before, part)]
        if len(table.shape) < 4:
            table = table[(*before, None)]
    return table


def _unset_mask_mod(*indices: Any) -> NoReturn:
    """The old function would get indices that count from the start of the picked part."""
    raise ValueError(
        "block_mask was indexed, so set its mask_mod to a function of the part's own indices, "
        "such as lambda b, h, p, j: whole.mask_mod(b, h, p + offset, j)"
    )


def _picture(keep: Any, full: Any) -> list[str]:
    """A cell stands for a square of blocks, and is two characters wide to look like one."""
    step = -(-max(keep.shape) // _PICTURE_SIDE)
    whole = keep & full

    def cell(row: int, column: int) -> str:
        square = slice(row, row + step), slice(column, column + step)
        return "██" if whole[square].all() else "░░" if keep[square].any() else "· "

    rows, columns = (range(0, size, step) for size in keep.shape)
    return ["".join(cell(row, column) for column in columns).rstrip() for row in rows]
