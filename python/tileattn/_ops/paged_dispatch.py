"""Picks the way from a call on a KV cache to the kernels. Each step shows in its host time."""

from __future__ import annotations

import sys
from typing import Any

from tileattn import _core
from tileattn._arrays import FRAMEWORK_BY_TYPE, find_framework
from tileattn._ops import paged_kernels as _paged_kernels
from tileattn._ops.call import Append, Call, Paging


def attend(call: tuple[Any, ...], paging: tuple[Any, ...], batch_invariant: bool) -> Any:
    """The tuples hold the fields of a `Call` and of a `Paging`."""
    q = call[0]
    if not _is_compiling():
        framework = FRAMEWORK_BY_TYPE.get(type(q)) or find_framework("q", q)
        if framework.exchange is not None:
            result = _core.attention_paged_of_tensors(
                framework.exchange, call, paging, batch_invariant
            )
            if result is not None:
                return result
        if framework.name != "torch.Tensor":
            return _paged_kernels.attention_paged(
                framework, Call(*call), Paging(*paging), batch_invariant
            )
    elif not isinstance(q, sys.modules["torch"].Tensor):
        return sys.modules["torch"].compiler.disable(attend)(call, paging, batch_invariant)
    from tileattn._ops.torch import paged

    return paged.attention_paged(Call(*call), Paging(*paging), batch_invariant)


def append(arguments: tuple[Any, ...], paging: tuple[Any, ...]) -> None:
    """The tuples hold the fields of an `Append` and of a `Paging`."""
    cache = arguments[0]
    if not _is_compiling():
        framework = FRAMEWORK_BY_TYPE.get(type(cache)) or find_framework("k_cache", cache)
        exchange = framework.exchange
        if exchange is not None and _core.append_kv_of_tensors(exchange, arguments, paging):
            return
        if framework.name != "torch.Tensor":
            _paged_kernels.append_kv(framework, Append(*arguments), Paging(*paging))
            return
    elif not isinstance(cache, sys.modules["torch"].Tensor):
        sys.modules["torch"].compiler.disable(append)(arguments, paging)
        return
    from tileattn._ops.torch import paged

    paged.append_kv(Append(*arguments), Paging(*paging))


def _is_compiling() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and bool(compiler.is_dynamo_compiling())
