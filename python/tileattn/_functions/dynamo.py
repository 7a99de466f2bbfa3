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
from torch._dynamo.variables import AutogradFunctionVariable, TensorVariable
from torch.overrides import TorchFunctionMode

from tileattn._functions.custom_ops import (
    Found,
    definition_of_function,
    enclosing_calls,
    result_of_call,
)
from tileattn._functions.values import FLOAT32, OPERATIONS, Captured, Scalar, Traced, tape_among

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


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def compile_only_inline(function: Any) -> bool:
    """After a graph break, neither it nor what it calls is compiled as a frame of its own.

    Parts of a function would be traced in either way, and each way finds only its own calls of an
    autograd.Function.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # from torch 2.7
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return True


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
        if not isinstance(value, Tensor) or not _is_stand_in(value):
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
        result = Traced.__torch_function__(function, types, arguments, keywords)
        return self.stand_in(self._with_own_backward(result))

    def _with_own_backward(self, value: Any) -> Any:
        """What `result_of_running_function` does without Dynamo."""
        if not isinstance(value, Scalar) or value.kind != FLOAT32 or not value.tape.has_gradients:
            return value
        name = _find_running_function()
        if not name:
            return value
        definition, places, constants = getattr(Found, name)
        if None in places:
            raise value.tape.refusal(f" passes {definition.name} a tensor; index it first")
        arguments = [self.pairs[x][1] if x >= 0 else constants[~x] for x in places]
        whole = result_of_call(value.tape, definition, definition, arguments)
        return value if whole is None else whole


def _is_stand_in(tensor: Tensor) -> bool:
    return tensor.dim() > 2 * len(_AXES) and 0 in tensor.shape


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _find_running_function() -> str:
    """The attribute of `Found` for the autograd.Function that Dynamo is inlining, or none.

    Its places are of stand-ins, or from -1 down of its constants, or None for other arguments.
    """
    for call in enclosing_calls(AutogradFunctionVariable.call_apply):
        places: list[int | None] = []
        constants: list[Any] = []
        for given in (*call["args"], *call["kwargs"].values()):
            if isinstance(given.realize(), TensorVariable):
                tensor = given.as_proxy().node.meta["example_value"]
                places.append(
                    int(tensor.shape[tensor.dim() // 2]) if _is_stand_in(tensor) else None
                )
            elif given.is_python_constant():
                places.append(~len(constants))
                constants.append(given.as_python_constant())
            elif given is not call.get("ctx"):
                places.append(None)
        definition = definition_of_function(call["self"].fn_cls)
        if definition.backward is not None and any(x is not None and x >= 0 for x in places):
            name = f"call_{abs(hash((definition, repr((places, constants)))))}"
            if not hasattr(Found, name):
                setattr(Found, name, (definition, places, constants))
            return name
    return ""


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
