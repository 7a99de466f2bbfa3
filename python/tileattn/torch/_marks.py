"""Marks for torch.compile: its own, less the seconds that it takes to import Dynamo."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def run_while_tracing(function: _Function) -> _Function:
    """As torch.compiler.assume_constant_result."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_compile(function: _Function) -> _Function:
    """As torch.compiler.disable, but from torch 2.7 on it adds no host time."""
    if not hasattr(_frames, "set_code_exec_strategy"):
        return cast("_Function", torch._compile._disable_dynamo(function))
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function
