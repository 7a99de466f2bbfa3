"""Calls that torch.compile, torch.export or another tracer records. They become operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileattn import _loaded
from tileattn._arguments import as_bool
from tileattn._arrays.torch_tensors import FRAMEWORK, check_storage
from tileattn._ops.call import PAGED, Append, Call, Classify, Merge, Rope, requested
from tileattn._ops.functions import with_traces
from tileattn._ops.kernels import with_seed
from tileattn._ops.torch import flops, inputs, operators

_is_jit_tracing: Callable[[], bool] = torch.jit._trace.is_tracing


def is_recorded() -> bool:
    """Whether a tracer or a dispatch mode, such as that of torch.export, must see every call."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def without_numpy(name: str, value: Any) -> Any:
    """torch.compile makes an array of each NumPy scalar, such as ``1 / np.sqrt(dim)``."""
    if name == "window" and isinstance(value, (tuple, list)):
        return tuple(without_numpy("side", side) for side in value)
    numpy = _loaded.numpy
    # After a graph break it is a scalar again.
    kinds = () if numpy is None else (numpy.ndarray, numpy.number, numpy.bool_)
    if not isinstance(value, kinds) or value.ndim > 0:
        return value
    tensor = torch.as_tensor(value)
    if name in operators.SCALES:  # so that its value is no part of the graph
        return tensor.float()
    if tensor.is_floating_point():
        return float(value)
    return bool(value) if tensor.dtype == torch.bool else int(value)


def attention(call: Call) -> Any:
    call = with_traces(call)
    inputs.refuse_missing_gradients(call)
    returns_lse = as_bool("return_lse", call.return_lse)
    returns_max_scores = as_bool("return_max_scores", call.return_max_scores)
    # torch.jit.trace checks its graph against a second one that it traces under no_grad.
    saves = inputs.any_requires_grad(inputs.differentiable(call)) and not _is_jit_tracing()
    call = with_seed(FRAMEWORK, call)
    if _compiles_a_transform():
        from tileattn._ops.torch import in_graph

        arguments = operators.arguments_of(call)
        out, lse, *others = in_graph.attention(call.kind, returns_max_scores, *arguments)
    else:
        out, lse, *others = results_of(call, saves)
    # An operator knows neither the memory of `out` nor `return_lse`.
    if call.out is not None:
        out = _copy_into(call.out, out)
    return requested(out, lse, returns_lse, others[-1:] if returns_max_scores else [])


def results_of(call: Call, saves: bool) -> Any:
    """The output, the LSE, what it `saves` for the backward, and the largest scores if wanted."""
    if call.kind == PAGED:
        name = "attention_paged"
    else:
        name = "attention_for_training" if saves else "attention"
    if as_bool("return_max_scores", call.return_max_scores):
        name += operators.WITH_MAX_SCORES
    if not torch.compiler.is_dynamo_compiling():
        flops.update_active_counters()
    return getattr(torch.ops.tileattn, name).default(*operators.arguments_of(call))


def classify(request: Classify) -> Any:
    like, *sizes, mask_mod = request
    # Only its device matters, so the graph need not wait for its values.
    like = torch.empty(0, device=like.device)
    return torch.ops.tileattn.classify_blocks.default(like, *sizes, *operators.parts_of(mask_mod))


def append_kv(append: Append) -> None:
    inputs.refuse_gradients("append_kv", zip(Append._fields, append, strict=True))
    torch.ops.tileattn.append_kv.default(*operators.append_arguments_of(append))


def apply_rope(rope: Rope) -> Any:
    inputs.refuse_gradients("apply_rope", zip(Rope._fields, rope, strict=True))
    return torch.ops.tileattn.apply_rope.default(*rope)


def merge(arguments: Merge) -> Any:
    if _compiles_a_transform():
        from tileattn._ops.torch import in_graph

        return in_graph.merge(*arguments)
    return torch.ops.tileattn.merge.default(*arguments)


def _compiles_a_transform() -> bool:
    return torch.compiler.is_dynamo_compiling() and torch._C._are_functorch_transforms_active()


def _copy_into(out: Tensor, result: Tensor) -> Tensor:
    if out.dtype != result.dtype:
        raise TypeError(f"out has dtype {out.dtype}, but it must be {result.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but it must be {tuple(result.shape)}")
    if out.is_meta != result.is_meta:
        raise ValueError(f"out is on {out.device}, but it must be on {result.device}")
    check_storage(out=out)
    return out.copy_(result)
