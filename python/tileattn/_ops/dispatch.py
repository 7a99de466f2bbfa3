"""Picks the way from a public function to the kernels. Each step shows in a call's host time."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from tileattn import _core, _loaded
from tileattn._arrays import FRAMEWORK_BY_TYPE, find_framework
from tileattn._ops import kernels
from tileattn._ops.call import Signature


@dataclass(frozen=True)
class Operation:
    name: str  # of its function in each of `kernels`, `torch.eager` and `torch.traced`
    model: str  # the name of the array that decides the framework
    signature: Signature
    # Makes the whole call on torch's tensors without running Python, or returns None.
    shortcut: Callable[[_core.Exchange, tuple[Any, ...]], Any] | None = None


def dispatch(operation: Operation, model: object, values: tuple[Any, ...]) -> Any:
    """`values` are in the order of the operation's signature."""
    # This comes first, so that torch.compile sees none of the state below.
    compiler = _loaded.compiler
    if compiler is not None and compiler.is_dynamo_compiling():
        return _trace(operation, model, values)
    framework = FRAMEWORK_BY_TYPE.get(type(model))
    if framework is None:
        framework = find_framework(operation.model, model)
        register_operators_if_torch_is_loaded()
    if (exchange := framework.exchange) is not None and (shortcut := operation.shortcut):
        result = shortcut(exchange, values)
        if result is not None:
            return result
    arguments = operation.signature.bind(values)
    if framework.name == "torch.Tensor":
        return getattr(_eager_torch(), operation.name)(arguments)
    return getattr(kernels, operation.name)(framework, arguments)


def _trace(operation: Operation, model: object, values: tuple[Any, ...]) -> Any:
    torch = _loaded.torch
    if not isinstance(model, torch.Tensor):
        return torch.compiler.disable(dispatch)(operation, model, values)
    from tileattn._ops.torch import traced

    signature = operation.signature
    named = {name: traced.without_numpy(name, values[i]) for i, name in enumerate(signature.names)}
    return getattr(traced, operation.name)(signature.record(**named))


@functools.cache
def _eager_torch() -> ModuleType:
    """Cheaper than an import statement in each call."""
    return importlib.import_module("tileattn._ops.torch.eager")


def register_operators_if_torch_is_loaded() -> None:
    """torch.export.load needs them before any call is traced."""
    library = getattr(_loaded.torch, "library", None)
    if hasattr(library, "register_fake"):  # from torch 2.4
        importlib.import_module("tileattn._ops.torch.operators")
