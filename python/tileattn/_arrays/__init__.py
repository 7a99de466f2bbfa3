"""Finds the adapter for an array, without importing any framework that is not in use."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from tileattn._arguments import wrong_type
from tileattn._arrays.base import Framework

# The module that defines an array type, the type, and the module here that adapts it.
_ADAPTERS = (
    ("torch", "Tensor", "torch_tensors"),
    ("numpy", "ndarray", "numpy_arrays"),
    ("cupy", "ndarray", "cupy_arrays"),
    ("tileattn._arrays.device_array", "DeviceArray", "device_arrays"),
)

FRAMEWORK_BY_TYPE: dict[type, Framework[Any]] = {}


def find_framework(name: str, array: object) -> Framework[Any]:
    for module, array_type, adapter in _ADAPTERS:
        if isinstance(array, getattr(sys.modules.get(module), array_type, ())):
            framework: Framework[Any] = importlib.import_module(f"{__name__}.{adapter}").FRAMEWORK
            FRAMEWORK_BY_TYPE[type(array)] = framework
            return framework
    raise wrong_type(name, array, "a torch.Tensor, a numpy.ndarray or a cupy.ndarray")
