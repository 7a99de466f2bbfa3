"""A kernel as XLA's custom call. Only here is the platform known."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy

from tileattn import _core
from tileattn._arrays.dtypes import FP8
from tileattn.jax._kernel import Kernel, Shaped, result_types, workspace_words
from tileattn.jax._releases import ffi

_TARGETS = ("tileattn_forward", "tileattn_backward")
_WITH_HEAD_DIM = ("q", "k", "v", "out", "d_out", "d_q", "d_k", "d_v")


def register_targets() -> None:
    """JAX keeps those of a platform until that is first used."""
    for platform in ("cpu", "CUDA"):
        for target, handler in zip(_TARGETS, _core.xla_handlers(platform == "CUDA"), strict=True):
            ffi.register_ffi_target(target, handler, platform=platform)


def on_cpu(*arrays: Any, kernel: Kernel) -> list[Any]:
    operands = dict(zip(kernel.operands, arrays, strict=True))
    return list(_custom_call(kernel, operands, result_types(kernel, operands)).values())


def on_gpu(*arrays: Any, kernel: Kernel) -> list[Any]:
    operands = dict(zip(kernel.operands, arrays, strict=True))
    wanted = result_types(kernel, operands)
    multiple = 16 if operands["k"].dtype.name == FP8 else 8
    for name, array in operands.items():
        if name in _WITH_HEAD_DIM and (padding := -array.shape[-1] % multiple):
            operands[name] = jnp.pad(array, [(0, 0)] * 3 + [(0, padding)])
    types = result_types(kernel, operands)
    if words := max(workspace_words(kernel, operands, gpu) for gpu in _unlike_gpus()):
        types["workspace"] = Shaped((words,), jnp.dtype("int32"))
    results = _custom_call(kernel, operands, types)
    return [
        results[name][..., : shape[-1]] if name in _WITH_HEAD_DIM else results[name]
        for name, (shape, _) in wanted.items()
    ]


def _unlike_gpus() -> list[int]:
    """One of each model, since the program may run on any."""
    models = {gpu.device_kind: gpu.local_hardware_id for gpu in jax.local_devices(backend="cuda")}
    return list(models.values())


def _custom_call(
    kernel: Kernel, operands: dict[str, Any], types: dict[str, Shaped]
) -> dict[str, Any]:
    attributes: dict[str, Any] = {"operands": " ".join(operands), "results": " ".join(types)}
    for name, value in kernel.options:
        if isinstance(value, tuple):
            sides = zip((f"{name}_left", f"{name}_right"), value, strict=True)
            attributes |= {side: numpy.int64(keys) for side, keys in sides if keys is not None}
        elif isinstance(value, str):
            attributes[name] = value
        else:
            attributes[name] = (numpy.float64 if isinstance(value, float) else numpy.int64)(value)
    shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types.values()]
    results = ffi.ffi_call(_TARGETS[kernel.is_backward], shapes)(*operands.values(), **attributes)
    return dict(zip(types, results, strict=True))
