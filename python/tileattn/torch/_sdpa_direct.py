"""The commonest SDPA calls, without the checks and transposes that would double their host time.

The binding checks them, and swaps the axes of the inputs, the output and the gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileattn import _core
from tileattn._arrays.torch_tensors import FRAMEWORK
from tileattn._ops.call import Call, Results, Signature
from tileattn._ops.torch import derivatives, eager
from tileattn.torch._checkpoints import innermost_hooks
from tileattn.torch._sdpa_checks import HALF_DTYPES

_EXCHANGE: Any = FRAMEWORK.exchange and FRAMEWORK.exchange.with_heads_first()
_is_transformed = torch._C._are_functorch_transforms_active
_call_of = Signature(Call, ("q", "k", "v", "causal", "q_offset", "scale")).bind
_Options = tuple[bool, int | None, float | None]  # the last three of those


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Any:
    """The output of an eager call without a mask, or None if it needs more than the kernel."""
    if not (
        type(q) is type(k) is type(v) is Tensor
        and type(dropout_p) is float
        and dropout_p == 0
        and type(is_causal) is type(enable_gqa) is bool
        and q.dtype in HALF_DTYPES
        and k.dtype is q.dtype
        and _EXCHANGE is not None
        and not _EXCHANGE.is_in_a_mode()
        and not _is_transformed()
    ):
        return None
    options = is_causal, 0 if is_causal else None, scale
    try:
        if q.numel() == 0 or not (enable_gqa or q.size(1) == k.size(1)):
            return None
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            # A checkpoint might recompute on the general path, which saves other tensors.
            has_hooks = innermost_hooks(False) is not None
            return None if has_hooks else _attend_with_gradients(q, k, v, options)
        return _core.attention_of_tensors(_EXCHANGE, _call_of((q, k, v, *options)), False)
    except (TypeError, ValueError, IndexError, RuntimeError):
        return None  # the general path broadcasts, or names the cause in SDPA's terms


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: _Options) -> Tensor | None:
        results = _core.attention_of_tensors(_EXCHANGE, _call_of((q, k, v, *options)), True)
        if results is None:
            return None
        ctx.save_for_backward(q, k, v, *results)
        ctx.options = options
        out: Tensor = results[0]
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        tensors = *ctx.saved_tensors, d_out
        return *derivatives.once(lambda: _gradients(tensors, ctx.options), *tensors), None


def _gradients(tensors: tuple[Tensor, ...], options: _Options) -> derivatives.TensorGradients:
    backward = eager.watched_backward()
    if backward is None and not FRAMEWORK.wants_determinism():
        call, results = _call_of((*tensors[:3], *options)), Results(*tensors[3:])
        if gradients := _core.backward_of_tensors(_EXCHANGE, call, results, False, False):
            return gradients[:3]
    swapped = [tensor.transpose(1, 2) if tensor.dim() == 4 else tensor for tensor in tensors]
    causal, q_offset, scale = options  # Dynamo cannot trace _call_of
    call = Call(*swapped[:3], causal=causal, q_offset=q_offset, scale=scale)
    found = (backward or eager.plain_backward)(call, Results(*swapped[3:]), False, False, ())
    return [gradient.transpose(1, 2) for gradient in found[:3]]


_attend_with_gradients: Callable[..., Any] = super(torch.autograd.Function, _Attention).apply
