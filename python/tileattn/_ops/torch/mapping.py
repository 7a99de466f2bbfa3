"""vmap's rules: one call in which the mapped axis has joined another, or a call for each sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from tileattn._functions.tape import reads_index
from tileattn._ops.call import DENSE, FUNCTIONS, PACKED, PAGED, Call, Results
from tileattn._ops.torch.derivatives import ROW_SUM_WORDS

# The axes of each tensor of a dense call: b is the batch, h the heads, and a dot any other.
_DENSE_AXES = {
    **dict.fromkeys(("q", "k", "v", "out", "d_out"), "b.h."),
    **dict.fromkeys(("lse", "d_lse"), "bh."),
    **dict.fromkeys(("bias", "mask"), "bh.."),
    "sinks": "h",
    "alibi_slopes": "bh",
    "key_range": "b.",
    "key_indices": "b..",
    "q_offset": "b",
}
_PACKED_AXES = {
    **_DENSE_AXES,
    **dict.fromkeys(("q", "k", "v", "out", "d_out"), ".h."),
    **dict.fromkeys(("lse", "d_lse"), "h."),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), "."),
    "key_indices": "..",
}
_BROADCAST = ("bias", "mask")
_MAY_LACK_AXES = (*_BROADCAST, "alibi_slopes", "q_offset")
# Beyond it, v must stay a view of k, which a copy would end.
_WIDEST_SEPARATE_HEAD = 512


def leading(tensor: Tensor, dim: int | None, count: int) -> Tensor:
    """With the mapped axis first. `dim` is None for a tensor that all samples share."""
    return tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def sample_shape(tensor: Tensor, dim: int | None) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(tensor.shape) if axis != dim)


def loop(function: Callable[..., Any], arguments: Any, dims: Any, count: int) -> Any:
    """Stacks the results for each sample. `dims` has the structure of `arguments`."""
    leaves, structure = tree_flatten(arguments)

    def samples_of(leaf: Any, dim: int | None) -> Sequence[Any]:
        if dim is None:
            return [leaf] * max(count, 1)
        # With no sample, one of zeros gives the results' shapes.
        return leaf.unbind(dim) if count else [leaf.new_zeros(sample_shape(leaf, dim))]

    samples = zip(*map(samples_of, leaves, tree_flatten(dims)[0]), strict=True)
    results = [function(*tree_unflatten(sample, structure)) for sample in samples]
    return tree_map(lambda *x: None if x[0] is None else torch.stack(x)[:count], *results)


def fold_of(call: Call, dims: Call, count: int, wants_d_sinks: bool = False) -> Fold | None:
    """None where the samples need a call each. Malformed ones get that too, for its message.

    Dropout's mask depends on the batch index and the head, so with dropout the forward and the
    backward must choose alike, and samples that share a seed cannot be folded.
    """
    drops = call.seed is not None
    if call.kind == PAGED or count == 0 or (drops and dims.seed is None):
        return None
    # Sinks have no batch axis, and packed sequences have none to join.
    has_own_sinks = call.sinks is not None and (dims.sinks is not None or wants_d_sinks or drops)
    by_heads = call.kind == PACKED or has_own_sinks
    for trace in (getattr(call, name) for name in FUNCTIONS):
        if trace and (trace.arrays or reads_index(trace.code, "head" if by_heads else "batch")):
            return None
    shape = sample_shape(call.q, dims.q)
    if len(shape) != (4 if call.kind == DENSE else 3) or shape[-1] > _WIDEST_SEPARATE_HEAD:
        return None
    fold = Fold(call.kind, "h" if by_heads else "b", shape, count)
    return fold if all(map(fold.takes, Call._fields, call, dims)) else None


class Fold:
    """Joins the mapped axis to the batch or to the heads, as the outer part of that axis."""

    def __init__(self, kind: int, letter: str, q_shape: tuple[int, ...], count: int) -> None:
        self._axes = _DENSE_AXES if kind == DENSE else _PACKED_AXES
        self._letter, self._count = letter, count
        self._extent = q_shape[0 if letter == "b" else -2]
        # A sample's rows of the LSE come in this many runs, each of that many rows.
        self._runs = q_shape[0] if kind == DENSE and letter == "h" else 1
        self._rows = math.prod(q_shape[1 if kind == DENSE and letter == "h" else 0 : -1])

    def takes(self, name: str, value: object, dim: Any) -> bool:
        if name == "seed" or not isinstance(value, Tensor):
            return True
        shape, axis = sample_shape(value, dim), self._axis(name)
        if axis is None:
            return dim is None and (name in self._axes or not shape)
        rank = len(self._axes[name])
        if len(shape) > rank or (len(shape) < rank and name not in _MAY_LACK_AXES):
            return False
        if len(shape) < -axis:
            return True
        if name in ("k", "v") and self._letter == "h":
            return shape[axis] > 0 and self._extent % shape[axis] == 0
        return shape[axis] == self._extent or (shape[axis] == 1 and name in _BROADCAST)

    def call(self, call: Call, dims: Call, wants_d_bias: bool = False) -> Call:
        fields = {}
        for name, value, dim in zip(Call._fields, call, dims, strict=True):
            if not isinstance(value, Tensor) or (axis := self._axis(name)) is None:
                continue
            repeats = value.dim() < -axis or (name in _BROADCAST and value.shape[axis] == 1)
            if dim is not None or not repeats or (name == "bias" and wants_d_bias):
                fields[name] = self._joined(name, value, dim)
        if call.seed is not None:  # the samples' masks differ by their indices
            fields["seed"] = call.seed.select(dims.seed, 0)
        return call._replace(**fields)

    def results(self, results: Results, dims: Results) -> Results:
        return Results._make(
            None if value is None else self._joined(name, value, dim)
            for name, value, dim in zip(Results._fields, results, dims, strict=True)
        )

    def split(self, name: str, result: Tensor | None) -> Tensor | None:
        """The reverse, for a result with the axes of `name`. The mapped axis comes first."""
        if result is None:
            return None
        if name == "saved":
            sums = self._count * self._runs * self._rows * ROW_SUM_WORDS
            parts = torch.split(result, [result.shape[0] - sums, sums])
            return torch.cat([_swapped(x, self._runs, self._count).flatten(1) for x in parts], 1)
        axis = self._axis(name)
        assert axis is not None
        sizes = self._count, result.shape[axis] // self._count
        return torch.unflatten(result, axis, sizes).movedim(axis - 1, 0)

    def gradient(self, name: str, gradient: Any, source: Any, dim: int | None) -> Tensor | None:
        """Each sample's, summed over an axis along which `source` was broadcast for the fold."""
        if (split := self.split(name, gradient)) is None:
            return None
        shape = sample_shape(source, dim)
        ones = (1,) * (split.dim() - 1 - len(shape))
        return split.sum_to_size(self._count, *ones, *shape).reshape(self._count, *shape)

    def _axis(self, name: str) -> int | None:
        """It counts from the end."""
        axes = self._axes.get(name, "")
        return axes.index(self._letter) - len(axes) if self._letter in axes else None

    def _joined(self, name: str, tensor: Tensor, dim: int | None) -> Tensor:
        tensor = leading(tensor, dim, self._count)
        if name == "saved":  # all residuals come before all row sums
            sums = self._runs * self._rows * ROW_SUM_WORDS
            parts = torch.split(tensor, [tensor.shape[1] - sums, sums], 1)
            return torch.cat([_swapped(x, self._count, self._runs).flatten() for x in parts])
        axis = self._axis(name)
        assert axis is not None
        if name in _MAY_LACK_AXES:
            while tensor.dim() <= -axis:
                tensor = tensor.unsqueeze(1)
            shape = list(tensor.shape)
            shape[axis] = self._extent
            tensor = tensor.expand(shape)
        return tensor.movedim(0, axis - 1).flatten(axis - 1, axis)


def _swapped(words: Tensor, outer: int, inner: int) -> Tensor:
    """From (outer, inner, rest), flattened in any way, to (inner, outer, rest)."""
    return words.reshape(outer, inner, words.numel() // max(outer * inner, 1)).transpose(0, 1)
