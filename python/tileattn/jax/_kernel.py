"""The static part of a call, and what the core says of it before any array exists."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy

from tileattn import _core
from tileattn._arguments import refusal
from tileattn._arrays.dtypes import dtype_named, result_dtype
from tileattn._ops.call import Call, Gradients, Results

_SAVED = ("residuals", "row_sums")

_ADDRESS_STEP = 1 << 48  # so that the made-up views do not overlap


class Kernel(NamedTuple):
    """One forward or backward. Its arrays go by the names that the core has for them."""

    operands: tuple[str, ...]
    results: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]

    @property
    def is_backward(self) -> bool:
        return "d_out" in self.operands


class Shaped(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


def saved_names(dtype: Any) -> tuple[str, ...]:
    """float32 has no residuals, and an empty array that leaves a shard_map can crash XLA."""
    return _SAVED[1:] if dtype == jnp.float32 else _SAVED


def result_types(kernel: Kernel, operands: Mapping[str, Any]) -> dict[str, Shaped]:
    if kernel.is_backward:
        inputs = {name: operands[name.removeprefix("d_")] for name in kernel.results}
        return {name: Shaped(array.shape, array.dtype) for name, array in inputs.items()}
    batch, seq_q, heads, _ = operands["q"].shape
    dim_v = operands["v"].shape[-1]
    dtype = result_dtype(operands["q"].dtype.name)
    rows = (batch, heads, seq_q)
    types = {
        "out": Shaped((batch, seq_q, heads, dim_v), jnp.dtype(dtype)),
        **dict.fromkeys(("lse", "max_scores"), Shaped(rows, jnp.dtype("float32"))),
    }
    saved_words = _core.xla_saved_words(dtype_named("out", dtype), dim_v)
    for name, words in zip(_SAVED, saved_words, strict=True):
        types[name] = Shaped((*rows, words), jnp.dtype("int32"))
    return {name: types[name] for name in kernel.results}


def checked_scale(options: Mapping[str, Any], operands: Mapping[str, Any]) -> float:
    """Refuses what no device would take, and returns the scale with its default filled in."""
    return _core.requirements_of(_call(options, _views(operands, None)), False).scale


def workspace_words(kernel: Kernel, operands: Mapping[str, Any], gpu: int) -> int:
    """Also refuses what a GPU does not take."""
    views = _views({**operands, **result_types(kernel, operands)}, gpu)
    words = _workspace_words(kernel, views)
    if operands["k"].shape != operands["v"].shape:
        return words
    # XLA may pass one buffer as both, which the planner takes for latent attention.
    return max(words, _workspace_words(kernel, {**views, "v": views["k"]}))


def _workspace_words(kernel: Kernel, views: Mapping[str, _core.View]) -> int:
    call = _call(dict(kernel.options), views)
    if not kernel.is_backward:
        return _core.requirements_of(call, "row_sums" in kernel.results).workspace_floats
    results = Results(*map(views.get, Results._fields))
    gradients = Gradients(*map(views.get, Gradients._fields))._replace(d_captured=[])
    return _core.backward_workspace_floats(call, results, gradients)


def _call(options: Mapping[str, Any], views: Mapping[str, _core.View]) -> Call:
    inputs = {name: view for name, view in views.items() if name in Call._fields and name != "out"}
    return Call(**options, **inputs)


def _views(arrays: Mapping[str, Any], gpu: int | None) -> dict[str, _core.View]:
    """Row-major views at made-up addresses, which the core checks and never reads."""
    types = {name: Shaped(array.shape, array.dtype) for name, array in arrays.items()}
    if "seed" in types:
        types["seed"] = Shaped((), numpy.dtype("int64"))
    if parts := [types.pop(name) for name in _SAVED if name in types]:
        words = sum(int(numpy.prod(part.shape)) for part in parts)
        types["saved"] = Shaped((words,), numpy.dtype("int32"))
    views = {}
    for place, (name, (shape, dtype)) in enumerate(types.items(), start=1):
        if not all(isinstance(size, int) for size in shape):
            raise refusal(TypeError, name, f" has shape {shape}, but its sizes must be known")
        strides = tuple(int(numpy.prod(shape[axis + 1 :])) for axis in range(len(shape)))
        element = dtype_named(name, dtype.name)
        views[name] = _core.View(name, place * _ADDRESS_STEP, element, shape, strides, gpu)
    return views
