"""Calls that torch.compile, torch.export or another tracer records. They become operators."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import FRAMEWORK, check_storage
from tileattn._ops.arguments import as_probability
from tileattn._ops.call import DIFFERENTIABLE_COUNT, Call
from tileattn._ops.torch import inputs, operators


def is_recorded() -> bool:
    """Whether a tracer or a dispatch mode, such as that of torch.export, must see every call."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def attention(call: Call) -> Any:
    inputs.refuse_missing_gradients(call)
    check_what_the_schema_cannot(call)
    dropout, seed = as_probability("dropout", call.dropout), call.seed
    if dropout != 0 and seed is None:
        seed = FRAMEWORK.draw_seed(call.q)
    arguments = operators.arguments_of(call._replace(dropout=dropout, seed=seed))
    if inputs.any_requires_grad(call[:DIFFERENTIABLE_COUNT]):
        out, lse, _ = torch.ops.tileattn.attention_for_training.default(*arguments)
    else:
        out, lse = torch.ops.tileattn.attention.default(*arguments)
    return as_asked(call, out, lse)


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Any:
    return torch.ops.tileattn.merge.default(outs, lses)


def check_what_the_schema_cannot(call: Call) -> None:
    window = call.window
    if window is not None and not (isinstance(window, (tuple, list)) and len(window) == 2):
        raise TypeError(
            f"window is {reprlib.repr(window)}, but it must be a pair (left, right) or None"
        )
    if call.packed and (call.cu_seqlens_q is None or call.cu_seqlens_k is None):
        raise TypeError("cu_seqlens_q or cu_seqlens_k is None, but both must be tensors")


def as_asked(call: Call, out: Tensor, lse: Tensor) -> Any:
    """An operator knows neither `out` nor `return_lse`."""
    if call.out is not None:
        out = _copy_into(call.out, out)
    return (out, lse) if call.return_lse else out


def _copy_into(out: Tensor, result: Tensor) -> Tensor:
    if out.dtype != result.dtype:
        raise TypeError(f"out has dtype {out.dtype}, but it must be {result.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but it must be {tuple(result.shape)}")
    check_storage(out=out)
    return out.copy_(result)
