"""What tracing needs under torch.compile. It is imported only there."""

from __future__ import annotations

from typing import Any

from torch.overrides import TorchFunctionMode

from tileattn._functions.values import Captured, tape_of


class TupleIndexing(TorchFunctionMode):
    """Dynamo does not look for `__torch_function__` inside a tuple of indices."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        is_indexing = function.__name__ == "__getitem__" and isinstance(arguments[1], tuple)
        if is_indexing and tape_of(arguments[1]) is not None:
            return Captured(arguments[0])[arguments[1]]
        return function(*arguments, **(keywords or {}))
