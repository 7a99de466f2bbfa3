"""What FlopCounterMode counts for the operators, by PyTorch's convention for its own attention.

Only the matrix products count, and no mask lowers the count.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from tileattn._ops.call import DENSE, PACKED, Call

_FORMULAS: dict[Any, Callable[..., Any]] = {}


def register(name: str, call_of: Callable[[Sequence[Any]], Call], *, is_backward: bool) -> None:
    def formula(*arguments: Any, **_: object) -> Any:
        call = call_of(arguments)
        dim, dim_v = call.q.shape[-1], call.v.shape[-1]
        # The backward has the products for S, dQ and dK, and those for dP and dV.
        width = 3 * dim + 2 * dim_v if is_backward else dim + dim_v
        return 2 * width * call.q.shape[-2] * _scores_of_a_head(call)

    packet = getattr(torch.ops.tileattn, name)
    _FORMULAS[packet] = flop_counter.flop_registry[packet] = formula


def update_active_counters() -> None:
    """A counter copies the formulas when it is made, which may precede the operators."""
    for place in range(torch._C._len_torch_dispatch_stack()):
        mode = torch._C._get_dispatch_stack_at(place)
        counter = getattr(mode, "counter", mode)  # in older torch, the mode is the counter
        if isinstance(counter, flop_counter.FlopCounterMode):
            counter.flop_registry = _FORMULAS | counter.flop_registry


def _scores_of_a_head(call: Call) -> Any:
    q, k = call.q, call.k
    queries = math.prod(q.shape[:-2])
    if call.key_indices is not None:
        return queries * call.key_indices.shape[-1]
    if call.kind == DENSE:
        return queries * k.shape[1]
    if call.kind == PACKED:
        if _has_values(call.cu_seqlens_q) and _has_values(call.cu_seqlens_k):
            return _dot(_lengths(call.cu_seqlens_q, len(q)), _lengths(call.cu_seqlens_k, len(k)))
        if call.max_seqlen_q is not None:
            queries = (call.cu_seqlens_q.shape[0] - 1) * call.max_seqlen_q
        return queries * (k.shape[0] if call.max_seqlen_k is None else call.max_seqlen_k)

    capacity = k.shape[1] * (1 if call.page_table is None else call.page_table.shape[1])
    if not _has_values(call.seqlens_k):
        return queries * capacity
    keys = [min(max(length, 0), capacity) for length in call.seqlens_k.tolist()]
    if call.key_starts is not None and _has_values(call.key_starts):
        pairs = zip(keys, call.key_starts.tolist(), strict=False)
        keys = [end - min(max(start, 0), end) for end, start in pairs]
    if call.cu_seqlens is None:
        return q.shape[1] * sum(keys)
    if not _has_values(call.cu_seqlens):
        return queries * max(keys, default=0)
    return _dot(_lengths(call.cu_seqlens, len(q)), keys)


def _has_values(tensor: Tensor) -> bool:
    """A fake or a meta tensor has none, and each sequence then counts as the longest possible."""
    return type(tensor) is Tensor and not tensor.is_meta


def _lengths(offsets: Tensor, total: int) -> list[int]:
    """As the kernels read them: the batch ends where the offsets first fall."""
    lengths = offsets.clamp(0, total).diff().tolist()
    return list(itertools.takewhile(lambda length: length >= 0, lengths))


def _dot(queries: list[int], keys: list[int]) -> int:
    return sum(map(operator.mul, queries, keys))
