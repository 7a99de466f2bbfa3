"""Functions that torch.compile runs while it traces, instead of tracing them."""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def run_while_tracing(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, less the seconds that it takes to import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
