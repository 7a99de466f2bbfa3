"""Works a mask function out by blocks, once for many calls."""

from __future__ import annotations

import contextlib
from typing import Any, SupportsIndex

from tileattn import _core, _loaded
from tileattn._arguments import as_int, refusal
from tileattn._functions.blocks import BlockMask
from tileattn._functions.tape import is_compiling
from tileattn._functions.tracing import MaskMod, trace_mask
from tileattn._ops.call import Classify, Signature
from tileattn._ops.dispatch import Operation, dispatch

_CLASSIFY = Operation("classify", "like", Signature(Classify))


def block_mask(
    mask_mod: MaskMod,
    batch: SupportsIndex | None,
    heads: SupportsIndex | None,
    seq_q: SupportsIndex,
    seq_k: SupportsIndex,
    *,
    like: Any,
    q_offset: SupportsIndex | None = None,
) -> BlockMask:
    """Finds the blocks that ``mask_mod`` hides and those that it keeps whole, without waiting.

    Make a new one when the arrays that the function captures change.

    Args:
        mask_mod: As in ``attention``.
        batch: The number of sequences, or None if the mask is the same for all.
        heads: The number of query heads, or None likewise.
        seq_q: That of the calls that will take the result.
        seq_k: Likewise.
        like: Any array of their framework on their device, such as q.
        q_offset: Likewise, as an integer. The default is ``seq_k - seq_q``.
    """
    sequences = 1 if batch is None else _as_size("batch", batch)
    head_count = 1 if heads is None else _as_size("heads", heads)
    lengths = _as_size("seq_q", seq_q), _as_size("seq_k", seq_k)
    offset = lengths[1] - lengths[0] if q_offset is None else _as_integer("q_offset", q_offset)
    trace = trace_mask("mask_mod", mask_mod, like)
    request = like, sequences, head_count, *lengths, offset, trace
    with _outside_inference_mode():
        keep, full = dispatch(_CLASSIFY, like, request)
    return BlockMask(keep, full, _core.BLOCK_SIZE, mask_mod, lengths, offset)


def _outside_inference_mode() -> Any:
    """A mask that is cached during an evaluation may later be saved for a backward."""
    torch = _loaded.torch
    if torch is None or is_compiling() or not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(False)


def _as_integer(name: str, value: Any) -> Any:
    """Under a tracer it may be symbolic, and must stay so."""
    is_plain = type(value) is int or type(value).__name__ == "SymInt"
    return value if is_plain and abs(value) < 2**31 else as_int(name, value)


def _as_size(name: str, value: SupportsIndex) -> Any:
    if (size := _as_integer(name, value)) < 0:
        raise refusal(ValueError, name, f" is {size}, but it must be 0 or more")
    return size
