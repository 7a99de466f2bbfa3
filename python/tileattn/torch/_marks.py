"""Marks for torch.compile: its own, less the seconds that it takes to import Dynamo."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def run_while_tracing(function: _Function) -> _Function:
    """As torch.compiler.assume_constant_result."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def compile_only_inline(function: _Function) -> _Function:
    """As torch._dynamo.eval_frame.skip_code."""
    if hasattr(_frames, "set_code_exec_strategy"):
        action = _frames._FrameAction
        strategy = _frames._FrameExecStrategy(action.SKIP, action.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        _frames.skip_code(function.__code__)
    return function


def never_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """As torch.compiler.disable."""

    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        compiler = _frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _frames.set_eval_frame(compiler)

    vars(uncompiled)["_torchdynamo_disable"] = True
    return compile_only_inline(uncompiled)
