"""Calls under a transform that is itself compiled. Import this only while Dynamo traces.

Dynamo does not follow the transforms' rules for an autograd.Function. So it records these functions
unopened, and the next stage of the compiler traces through them to the operators.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileattn._ops.call import Merge
from tileattn._ops.torch import operators, transformed


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def attention(kind: int, returns_max_scores: bool, *arguments: Any) -> Any:
    call = operators.call_of_kind(kind, arguments)
    return transformed.seeded_attention(call._replace(return_max_scores=returns_max_scores))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def merge(outs: list[Tensor], lses: list[Tensor]) -> Any:
    return transformed.merge(Merge(outs, lses))
