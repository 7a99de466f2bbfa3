"""vmap: the mapped axis joins the batch where it can, and is a loop where it cannot."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tileattn.jax._kernel import Kernel, result_types

Run = Callable[[Kernel, dict[str, Any]], dict[str, Any]]

# The operands that may broadcast over the batch, and their rank with a batch axis.
_FULL_RANKS = {
    "bias": 4,
    "mask": 4,
    "alibi_slopes": 2,
    "q_offset": 1,
    **dict.fromkeys(("q_scale", "k_scale", "v_scale"), 2),
}
_PER_SCORE = ("bias", "mask")


def mapped(
    run: Run, arrays: Sequence[Any], axes: Sequence[int | None], *, kernel: Kernel
) -> tuple[list[Any], list[int]]:
    shared, varying = {}, {}
    for name, array, axis in zip(kernel.operands, arrays, axes, strict=True):
        if axis is None:
            shared[name] = array
        else:
            varying[name] = jnp.moveaxis(array, axis, 0)
    examples = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in varying.items()}
    examples |= shared
    if _can_fold(kernel, examples, varying):
        results = _folded(run, kernel, examples, varying)
    else:
        results = jax.lax.map(lambda example: run(kernel, {**shared, **example}), varying)
    return [results[name] for name in kernel.results], [0] * len(kernel.results)


def _full_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (_FULL_RANKS.get(name, 0) - len(shape)) + shape


def _can_fold(kernel: Kernel, examples: dict[str, Any], varying: dict[str, Any]) -> bool:
    # Sinks have no batch axis, and dropout's mask depends on the batch index.
    if "sinks" in varying or "d_sinks" in kernel.results or "seed" in examples:
        return False
    # A bias or a mask is never copied beyond the size that the caller's own arrays have.
    batch = examples["q"].shape[0]
    for name in examples.keys() & _PER_SCORE:
        is_per_example = name in varying or f"d_{name}" in kernel.results
        if _full_shape(name, examples[name].shape)[0] != (batch if is_per_example else 1):
            return False
    return True


def _folded(
    run: Run, kernel: Kernel, examples: dict[str, Any], varying: dict[str, Any]
) -> dict[str, Any]:
    count = len(next(iter(varying.values())))
    batch = examples["q"].shape[0]

    def fold(name: str, example: Any) -> Any:
        shape = _full_shape(name, example.shape)
        # Only a bias and a mask broadcast along an axis that they have.
        broadcasts = shape[0] == 1 if name in _PER_SCORE else shape != example.shape
        if name in varying:
            array = varying[name].reshape(count, *shape)
        elif name == "sinks" or (broadcasts and f"d_{name}" not in kernel.results):
            return example
        else:
            array = example.reshape(shape)
        return jnp.broadcast_to(array, (count, batch, *shape[1:])).reshape(
            count * batch, *shape[1:]
        )

    results = run(kernel, {name: fold(name, example) for name, example in examples.items()})
    types = result_types(kernel, examples)
    return {name: array.reshape(count, *types[name].shape) for name, array in results.items()}
