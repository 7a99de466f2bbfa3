"""What differs between releases of JAX."""

from __future__ import annotations

import importlib
from typing import Any

import jax

if jax.__version_info__ < (0, 4, 35):
    raise ImportError(f"tileattn.jax needs jax 0.4.35 or later, but found {jax.__version__}")

ffi: Any = importlib.import_module(
    "jax.ffi" if jax.__version_info__ >= (0, 5) else "jax.extend.ffi"
)


def type_of(array: Any) -> Any:
    return jax.typeof(array) if hasattr(jax, "typeof") else jax.core.get_aval(array)


def new_type(like: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """It varies over the same axes of a shard_map as `like`."""
    fields = {"shape": shape, "dtype": dtype, "weak_type": False}
    if (sharding := getattr(like, "sharding", None)) is not None:
        fields["sharding"] = jax.sharding.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec())
    return like.update(**fields)


def explicit_axes(aval: Any) -> list[Any]:
    """The mesh axes that shard the array, if its type says so."""
    sharding = getattr(aval, "sharding", None)
    return [] if sharding is None else [axis for axis in sharding.spec if axis is not None]


def varying_alike(arrays: dict[str, Any]) -> dict[str, Any]:
    """In a shard_map, makes each vary over the axes that any does.

    The transpose of that cast sums the gradient of an array that the shards share.
    """
    varying = {name: _varying_axes(array) for name, array in arrays.items()}
    union = frozenset().union(*varying.values())
    return {name: _vary(array, union - varying[name]) for name, array in arrays.items()}


def _varying_axes(array: Any) -> frozenset[Any]:
    aval = type_of(array)
    if hasattr(aval, "manual_axis_type"):
        return frozenset(aval.manual_axis_type.varying)
    return frozenset(getattr(aval, "vma", ()))


def _vary(array: Any, axes: frozenset[Any]) -> Any:
    if not axes:
        return array
    names = tuple(sorted(axes, key=str))
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(array, names, to="varying")
    return jax.lax.pvary(array, names)
