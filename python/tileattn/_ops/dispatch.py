"""Picks the way from a public function to the kernels."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tileattn._arrays import FRAMEWORK_BY_TYPE, find_framework
from tileattn._ops.arguments import as_probability
from tileattn._ops.call import Call, call_with_seed
from tileattn._ops.forward import forward

# By the type of q. Each makes the whole call without running Python, or returns None.
_SHORTCUTS: dict[type, Callable[[tuple[Any, ...]], Any]] = {}


def attend(arguments: tuple[Any, ...]) -> Any:
    """`arguments` are the fields of a `Call`. Each step here shows in a call's host time."""
    # This comes first, so that torch.compile sees none of the state below.
    compiler = sys.modules.get("torch.compiler")
    if compiler is not None and compiler.is_dynamo_compiling():
        return _attend_in_trace(arguments)
    shortcut = _SHORTCUTS.get(type(arguments[0]))
    result = None if shortcut is None else shortcut(arguments)
    return _attend_in_python(Call._make(arguments)) if result is None else result


def _attend_in_trace(arguments: tuple[Any, ...]) -> Any:
    torch = sys.modules["torch"]
    if not isinstance(arguments[0], torch.Tensor):
        return torch.compiler.disable(attend)(arguments)
    from tileattn._ops.torch import traced

    return traced.attention(Call(*arguments))


def _attend_in_python(call: Call) -> Any:
    q = call.q
    framework = FRAMEWORK_BY_TYPE.get(type(q)) or find_framework("q", q)
    if framework.exchange is not None:
        _SHORTCUTS[type(q)] = framework.exchange.attention_outside_modes
    if framework.name == "torch.Tensor":
        return eager_torch().attention(call)
    if as_probability("dropout", call.dropout) and call.seed is None:
        call = call._replace(seed=framework.draw_seed(q))
    return forward(framework, call)


def seeded_attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """`attention` or, given `cu_seqlens_*`, `attention_varlen`, with dropout's `seed` given."""
    return attend(call_with_seed(q, k, v, **options))


@functools.cache
def eager_torch() -> ModuleType:
    """Cheaper than an import statement in each call."""
    return importlib.import_module("tileattn._ops.torch.eager")


def register_operators_if_torch_is_loaded() -> None:
    """Any call registers them too, but torch.export.load needs them without one."""
    library = getattr(sys.modules.get("torch"), "library", None)
    if hasattr(library, "register_fake"):  # from torch 2.4
        importlib.import_module("tileattn._ops.torch.operators")
        importlib.import_module("tileattn._ops.torch.paged")
