"""Traces a torch.library.custom_op or an autograd.Function by its Python forward and backward."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from tileattn import _loaded
from tileattn._functions.tape import Tape, requires_grad


class Definition(NamedTuple):
    name: str
    forward: Callable[..., Any]  # it takes the context first, unless there is a `setup_context`
    setup_context: Callable[..., Any] | None
    backward: Callable[..., Any] | None


class Found:
    """Has an attribute for each definition, since Dynamo can read none of torch's own tables."""


def definition_of_operator(function: Any) -> Definition | None:
    """None for any other function of torch."""
    operators = _loaded.torch._ops
    if not isinstance(function, (operators.OpOverload, operators.OpOverloadPacket)):
        return None
    name = _find_operator(function)
    return getattr(Found, name) if name else None


def _find_operator(function: Any) -> str:
    """The name of its attribute in `Found`, or none."""
    qualified: str = getattr(function, "overloadpacket", function)._qualified_op_name
    custom = _loaded.torch._library.custom_ops.OPDEFS.get(qualified)
    if custom is None:
        return ""
    name, setup = qualified.replace("::", "__"), custom._setup_context_fn or _set_up_nothing
    setattr(Found, name, Definition(qualified, custom._init_fn, setup, custom._backward_fn))
    return name


# As torch.compiler.assume_constant_result would mark it, but without importing Dynamo.
_find_operator._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _set_up_nothing(ctx: Any, inputs: Any, output: Any) -> None:
    pass


def definition_of_function(function: Any) -> Definition:
    """Of a subclass of autograd.Function."""

    def own(name: str) -> Any:
        method = getattr(function, name)
        return None if method is getattr(_loaded.torch.autograd.Function, name) else method

    backward = own("backward") or own("vjp")
    return Definition(function.__name__, function.forward, own("setup_context"), backward)


def result_of_operator(
    tape: Any, definition: Definition, arguments: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    if not _needs_backward(tape, definition, (*arguments, *keywords.values())):
        return definition.forward(*arguments, **keywords)
    bound = inspect.signature(definition.forward).bind(*arguments, **keywords)
    bound.apply_defaults()
    if bound.kwargs:
        raise tape.refusal(
            f" needs the backward of {definition.name}, whose arguments must not be keyword-only"
        )
    return _with_own_backward(tape, definition, bound.args)


def result_of_running_function(tape: Tape) -> Any:
    """Of the autograd.Function whose forward is being traced, or None if its backward is of no use.

    Nothing tells which value the forward will return, so each of its floats must be this one.
    """
    for call in enclosing_calls(_loaded.torch.autograd.Function.apply):
        arguments = call["args"]
        if any(getattr(x, "tape", None) is tape for x in arguments):
            return result_of_call(tape, arguments, definition_of_function(call["cls"]), arguments)
    return None


def result_of_call(tape: Tape, call: Any, definition: Definition, arguments: Sequence[Any]) -> Any:
    """`call` is any object that tells it from other calls."""
    if not _needs_backward(tape, definition, arguments):
        return None
    if tape.custom_call[0] is not call:
        result = _with_own_backward(tape, definition, arguments)
        tape.custom_call = call, result if result.dtype.is_floating_point else None
    return tape.custom_call[1]


def enclosing_calls(function: Any) -> list[dict[str, Any]]:
    """The variables of its running calls, outermost first. torch has no hook for `apply`."""
    calls = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is function.__code__:
            calls.append(frame.f_locals)
        frame = frame.f_back
    return calls[::-1]


class _Context:
    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    def save_for_backward(self, *values: Any) -> None:
        self.saved_tensors = values

    def set_materialize_grads(self, value: bool) -> None:
        pass

    def save_for_forward(self, *values: Any) -> None:
        pass


def _needs_backward(tape: Tape, definition: Definition, arguments: Sequence[Any]) -> bool:
    is_wanted = tape.has_gradients and not tape.is_in_custom_function
    return is_wanted and definition.backward is not None and any(map(requires_grad, arguments))


def _with_own_backward(tape: Tape, definition: Definition, arguments: Sequence[Any]) -> Any:
    """The forward's value on constants, plus a term of 0 with each derivative of the backward's."""
    name, forward, setup_context, backward = definition
    assert backward is not None
    if any(requires_grad(x) and x.shape != () for x in arguments):
        raise tape.refusal(f" needs the gradient of an array through {name}; index it first")

    tape.is_in_custom_function = True
    context = _Context(tuple(map(requires_grad, arguments)))
    inputs = [x.detach() if requires_grad(x) else x for x in arguments]
    if setup_context is None:
        output = forward(context, *inputs)
    else:
        output = forward(*inputs)
        setup_context(context, tuple(inputs), output)
    if getattr(output, "shape", None) != ():
        raise tape.refusal(f" gets several values from {name}; make it return one")
    output, upstream = output.detach(), output.new_ones(())
    slopes = backward(context, upstream) if output.dtype.is_floating_point else None
    for x, slope in zip(arguments, slopes if isinstance(slopes, tuple) else [slopes], strict=False):
        if slope is None or not requires_grad(x):
            continue
        if not tape.is_proportional(getattr(slope, "place", -1), upstream.place):
            raise tape.refusal(f" uses {name}, whose backward is not linear in the gradient")
        term = (x * upstream - x.detach()) * slope.detach()  # x may be a 0-d tensor
        output = output + term.where(term == 0, 0.0)  # which an infinity would make NaN
    tape.is_in_custom_function = False
    return output
