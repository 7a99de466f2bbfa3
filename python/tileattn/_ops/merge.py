"""The public merge function."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from tileattn import _loaded
from tileattn._arguments import wrong_type
from tileattn._arrays import find_framework
from tileattn._arrays.base import Array
from tileattn._ops.call import Merge, Signature
from tileattn._ops.dispatch import Operation, dispatch

_MERGE = Operation("merge", "outs[0]", Signature(Merge))


def merge(outs: Sequence[Array] | Array, lses: Sequence[Array] | Array) -> tuple[Array, Array]:
    """Turns the results of attention over disjoint sets of keys into the result over their union.

    The arrays are all torch tensors, all NumPy arrays or all CuPy arrays, on one device. Any
    strides and head dim will do. Sums are in float32 and are rounded once. On a GPU the work is
    queued on the current stream, as one launch for every 32 parts. With torch tensors, gradients
    flow from both results to every part.

    Args:
        outs: One or more outputs, each (batch, seq, heads, dim) or, packed, (total, heads, dim),
            with one dtype: float16, bfloat16 or float32. A single array stands for the parts
            stacked along its first axis.
        lses: Their log-sum-exps, likewise: float32, (batch, heads, seq) or (heads, total).

    Returns:
        The output and the log-sum-exp, as new contiguous arrays. A part whose log-sum-exp is -inf
        adds nothing, whatever its row holds; if all are so, the row gives 0 and -inf.

    Raises:
        TypeError, ValueError: An argument is not accepted.
        RuntimeError: The driver, the compiler or the GPU failed.
    """
    parts = _as_list("outs", outs), _as_list("lses", lses)
    merged: tuple[Array, Array] = dispatch(_MERGE, parts[0][0], parts)
    return merged


def _as_list(name: str, parts: Any) -> list[Any]:
    if isinstance(parts, Sequence):
        listed = list(parts)
    elif hasattr(parts, "shape"):
        listed = _unstacked(name, parts)
    else:
        raise wrong_type(name, parts, "a sequence of arrays or an array")
    if not listed:
        raise ValueError(f"{name} is empty, but it must have at least one part")
    return listed


def _should_have_memory(stack: Any) -> bool:
    torch = _loaded.torch
    if torch is None or not isinstance(stack, torch.Tensor):
        return True
    return not (
        torch.compiler.is_compiling()
        or stack.is_meta
        or torch._C._are_functorch_transforms_active()
    )


def _unstacked(name: str, stack: Any) -> list[Any]:
    """Views along the first axis."""
    if _should_have_memory(stack):
        find_framework(name, stack).check_readable(name, stack)
    if not stack.shape:
        raise ValueError(f"{name} has no axes, but it must have the parts along its first")
    if isinstance(stack, Iterable):
        return list(stack)
    # A DeviceArray cannot be indexed.
    (count, *shape), (step, *strides) = stack.shape, stack.strides
    part = dataclasses.replace(stack, shape=tuple(shape), strides=tuple(strides))
    return [dataclasses.replace(part, offset=part.offset + i * step) for i in range(count)]
