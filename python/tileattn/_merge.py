"""The public merge function."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from tileattn import _core
from tileattn._arguments import type_name
from tileattn._frameworks import FRAMEWORK_BY_TYPE, find_framework
from tileattn._frameworks.base import Array, Framework

_DTYPES = {"outs": ("float16", "bfloat16", "float32"), "lses": ("float32",)}


def merge(outs: Sequence[Array] | Array, lses: Sequence[Array] | Array) -> tuple[Array, Array]:
    """Turns the results of attention over disjoint sets of keys into the result over their union.

    The arrays are all torch tensors, all NumPy arrays or all CuPy arrays, on one device. Any
    strides and head dim will do. Sums are in float32 and are rounded once. On a GPU the work is
    queued on the current stream, as one launch for every 32 parts. There are no gradients.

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
        RuntimeError: The driver, the compiler or the card failed.
    """
    outs, lses = _as_list("outs", outs), _as_list("lses", lses)
    first = outs[0]
    framework = FRAMEWORK_BY_TYPE.get(type(first)) or find_framework("outs[0]", first)
    out_views = _views(framework, "outs", outs)
    lse_views = _views(framework, "lses", lses)
    floats = _core.merge_workspace_floats(out_views, lse_views)

    out = framework.empty(first, first.shape)
    lse = framework.empty(first, lses[0].shape, fp32=True)
    workspace = framework.empty(first, (floats,), fp32=True) if floats else None
    _core.merge(
        out_views,
        lse_views,
        framework.view("out", out),
        framework.view("lse", lse),
        None if workspace is None else framework.view("workspace", workspace),
        framework.current_stream(first),
    )
    return out, lse


def _as_list(name: str, parts: Any) -> list[Any]:
    if isinstance(parts, Sequence):
        listed = list(parts)
    elif hasattr(parts, "shape"):
        listed = _unstacked(name, parts)
    else:
        raise TypeError(
            f"{name} is a {type_name(parts)}, but it must be a sequence of arrays or an array"
        )
    if not listed:
        raise ValueError(f"{name} is empty, but it must have at least one part")
    return listed


def _unstacked(name: str, stack: Any) -> list[Any]:
    """Views along the first axis."""
    find_framework(name, stack).check_readable(name, stack)
    if not stack.shape:
        raise ValueError(f"{name} has no axes, but it must have the parts along its first")
    if isinstance(stack, Iterable):
        return list(stack)
    # A DeviceArray cannot be indexed.
    (count, *shape), (step, *strides) = stack.shape, stack.strides
    part = dataclasses.replace(stack, shape=tuple(shape), strides=tuple(strides))
    return [dataclasses.replace(part, offset=part.offset + i * step) for i in range(count)]


def _views(framework: Framework[Array], name: str, parts: list[Array]) -> list[_core.View]:
    """A part that no view describes is replaced by a copy, which `parts` then keeps alive."""
    views = []
    for index, part in enumerate(parts):
        label = f"{name}[{index}]"
        if not isinstance(part, framework.array_type):
            raise TypeError(
                f"{label} is a {type_name(part)}, but it must be a {framework.name} like outs[0]"
            )
        if (dtype := framework.dtype_name(part)) not in _DTYPES[name]:
            raise TypeError(
                f"{label} has dtype {dtype}, but it must be {' or '.join(_DTYPES[name])}"
            )
        view = framework.view(label, part)
        if not (view.aligned and framework.is_plain(part)):
            parts[index] = framework.broadcast_copy(part, fp32=False)
            view = framework.view(label, parts[index])
        views.append(view)
    return views
