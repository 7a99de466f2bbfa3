"""Tracing under torch.compile, where a function gets tensors that stand in for the traced values.

Dynamo would not call another object's comparison with a dynamic integer, and would not find its
`__torch_function__` in a tuple of indices.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch.overrides import TorchFunctionMode

from tileattn._functions.values import OPERATIONS, Captured, Scalar, Traced, tape_among

# A stand-in has these axes on both sides of one whose size is its place. No captured array has so
# many. Its value's shape is at both ends, because Dynamo does not ask a mode for a shape.
_AXES = (0, 0)
# What Dynamo makes of `+=` and the like.
_AUGMENTED = ("add_", "sub_", "mul_", "div_", "floor_divide_", "remainder_", "pow_")
# In a checkpoint Dynamo takes the entering of a mode for a side effect, though it is left again.
_UNCHECKED = getattr(
    torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer", None
)


def call_with_tensors(function: Callable[..., Any], arguments: Sequence[Scalar]) -> Any:
    if _UNCHECKED is None:
        return _call_in_mode(function, arguments)
    return _UNCHECKED(_call_in_mode, function, arguments)


def _call_in_mode(function: Callable[..., Any], arguments: Sequence[Scalar]) -> Any:
    mode = _StandIns()
    tensors = [mode.stand_in(argument) for argument in arguments]
    with mode:
        result = function(*tensors)
    return mode.meant_by(result)


class _StandIns(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.pairs: list[tuple[Tensor, Traced]] = []

    def stand_in(self, value: Any) -> Any:
        if not isinstance(value, Traced):
            return value
        shape = (*value.shape, *_AXES, len(self.pairs), *_AXES, *value.shape)
        tensor = torch.empty(shape, dtype=value.dtype, device=value.device)
        self.pairs.append((tensor, value))
        return tensor

    def meant_by(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return type(value)([self.meant_by(part) for part in value])
        if isinstance(value, Captured):
            return self.meant_by(value.array)
        if not isinstance(value, Tensor) or value.dim() <= 2 * len(_AXES) or 0 not in value.shape:
            return value
        if value.dim() % 2 == 0:  # Dynamo does not show an unpacking to a mode
            raise self.pairs[0][1].tape.refusal(" unpacks a row under torch.compile; index it")
        tensor, traced = self.pairs[value.shape[value.dim() // 2]]
        if value is tensor:
            return traced
        comptime(_require_abs)  # Dynamo does not show Python's abs() to a mode
        return traced.abs()

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = function.__name__
        if name == "__get__":  # such as the dtype, which a stand-in has right
            return function(*arguments)
        arguments = self.meant_by(arguments)
        keywords = {key: self.meant_by(value) for key, value in (keywords or {}).items()}
        if tape_among(arguments, keywords) is None:
            return function(*arguments, **keywords)
        if name == "__iter__":
            return iter([self.stand_in(value) for value in OPERATIONS[name](*arguments)])
        if name in _AUGMENTED:
            function = getattr(Tensor, name.removesuffix("_"))
        elif getattr(function, "__module__", None) == "_operator":  # in a strict export
            return self.stand_in(OPERATIONS[_method_for(function)](*arguments))
        return self.stand_in(Traced.__torch_function__(function, types, arguments, keywords))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _method_for(function: Any) -> str:
    """Of a function of `operator`, whose name Dynamo cannot read."""
    return f"__{function.__name__.removesuffix('_')}__"


def _require_abs(context: Any) -> None:
    """Runs in the compiler, on the graph that made the caller's `value`."""
    node = context.get_local("value").as_proxy().node
    while node.target in (operator.abs, abs):
        node = node.args[0]
    if node.target is not torch.empty:
        context.graph_break(f"a mask or score function uses {node.target}; use torch's function")
