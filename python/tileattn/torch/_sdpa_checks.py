"""Why a call of scaled_dot_product_attention cannot run. Each check returns None if it can.

They are at least as strict as PyTorch, so that a routed call that PyTorch refuses reaches it.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from tileattn import _core, _loaded
from tileattn._arguments import kind_of
from tileattn._arrays.torch_tensors import has_tangent
from tileattn.torch._marks import run_while_tracing

Shape = Sequence[int]

PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_LARGEST_SCALE = 1e38
HALF_DTYPES = (torch.bfloat16, torch.float16)
_WIDEST_HEADS: dict[torch.device, int] = {}
_is_jit_tracing: Callable[[], bool] = torch.jit._trace.is_tracing


class Refusal(NamedTuple):
    error: type[Exception]
    cause: str


def as_causal_bias(mask: object) -> Any:
    """`mask` if it is a CausalBias. Its module is slow to import, and loaded if there is one."""
    if type(mask) is Tensor:
        return None
    module = _loaded.attention_bias
    return mask if module is not None and isinstance(mask, module.CausalBias) else None


def of_tensors(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Refusal | None:
    if torch._C._are_functorch_transforms_active():
        cause = "a torch.func transform is active, but for that you must call tileattn.attention"
        return Refusal(TypeError, cause)
    if _is_jit_tracing():
        return Refusal(TypeError, "torch.jit.trace cannot record this call; torch.export can")
    refusal = _of_tensor("query", query) or _of_tensor("key", key) or _of_tensor("value", value)
    if refusal is None and mask is not None:
        refusal = _of_tensor("attn_mask", mask)
    if refusal is not None:
        return refusal
    device = query.device
    if (
        key.device != device
        or value.device != device
        or not (mask is None or mask.device == device)
    ):
        return Refusal(ValueError, f"query is on {device}, but key, value or attn_mask is not")
    if not (query.is_cpu or (query.is_cuda and torch.version.hip is None) or query.is_meta):
        cause = f"query is on {device}, but it must be on the CPU or an NVIDIA GPU"
        return Refusal(ValueError, cause)
    return None


def _of_tensor(name: str, tensor: Tensor) -> Refusal | None:
    kind = type(tensor)
    if kind is not Tensor and not isinstance(tensor, Tensor):
        return Refusal(TypeError, f"{name} is {kind_of(tensor)}, but it must be a torch.Tensor")
    if tensor.is_nested or tensor.layout != torch.strided:
        layout = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        return Refusal(TypeError, f"{name} is a {layout} tensor, but it must be a dense one")
    if kind not in PLAIN_TYPES:
        return Refusal(TypeError, f"{name} is a {kind.__name__}, but it must be a plain tensor")
    if forward_ad._current_level >= 0 and has_tangent(tensor):
        cause = f"{name} carries a forward-mode tangent, but tileattn has only a backward pass"
        return Refusal(ValueError, cause)
    return None


def of_options(
    has_mask: bool, dropout_p: float, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Refusal | None:
    if type(is_causal) is not bool or type(enable_gqa) is not bool:
        name, flag = (
            ("enable_gqa", enable_gqa) if type(is_causal) is bool else ("is_causal", is_causal)
        )
        return Refusal(TypeError, f"{name} is {kind_of(flag)}, but it must be True or False")
    if has_mask and is_causal:
        return Refusal(ValueError, "attn_mask and is_causal are both set, but only one may be")
    if not _is_number(dropout_p):
        return Refusal(TypeError, f"dropout_p is {kind_of(dropout_p)}, but it must be a number")
    if not (scale is None or _is_number(scale)):
        return Refusal(TypeError, f"scale is {kind_of(scale)}, but it must be a number or None")
    if not 0 <= dropout_p <= 1:
        return Refusal(ValueError, f"dropout_p is {dropout_p}, but it must be from 0 to 1")
    if scale is not None and not -_LARGEST_SCALE <= scale <= _LARGEST_SCALE:
        return Refusal(ValueError, f"scale is {scale}, but it must be within ±{_LARGEST_SCALE}")
    return None


def _is_number(value: object) -> bool:
    if isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        return True
    return isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad


def of_dtypes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Refusal | None:
    dtype = query.dtype
    if key.dtype != dtype or value.dtype != dtype:
        dtypes = f"{dtype}, {key.dtype} and {value.dtype}"
        return Refusal(TypeError, f"query, key and value are {dtypes}, but they must agree")
    if dtype not in HALF_DTYPES and (dtype != torch.float32 or query.is_cuda):
        accepted = "float16 or bfloat16, or on the CPU float32"
        return Refusal(TypeError, f"query is {dtype}, but it must be {accepted}")
    if mask is not None and mask.dtype not in (torch.bool, dtype, torch.float32):
        accepted = "bool, float32 or the dtype of query"
        return Refusal(TypeError, f"attn_mask is {mask.dtype}, but it must be {accepted}")
    return None


def of_gpu(query: Tensor, value: Tensor) -> Refusal | None:
    widest = _widest_head(query.device)
    if widest == 0:
        return Refusal(ValueError, f"{query.device} is too old: tileattn needs sm_80 or later")
    if query.shape[-1] > widest or value.shape[-1] > widest:
        return Refusal(ValueError, f"a head dim is over {widest}, the most on {query.device}")
    return None


@run_while_tracing
def _widest_head(device: torch.device) -> int:
    """It is 0 for a device that tileattn cannot use."""
    widest = _WIDEST_HEADS.get(device)
    if widest is None:
        is_supported = capability(device) >= (8, 0)
        widest = _core.Gpu.present(device.index).widest_head if is_supported else 0
        _WIDEST_HEADS[device] = widest
    return widest


def capability(device: torch.device) -> tuple[int, int]:
    """It is (0, 0) for all but NVIDIA's GPUs."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)


def of_shapes(q: Shape, k: Shape, v: Shape, mask: Shape | None, enable_gqa: bool) -> Refusal | None:
    rule = _broken_rule(q, k, v, mask, enable_gqa)
    if rule is None:
        return None
    if torch.compiler.is_dynamo_compiling():  # the sizes may be symbols
        return Refusal(ValueError, rule)
    shapes = f"query is {tuple(q)}, key {tuple(k)}, value {tuple(v)}"
    if mask is not None:
        shapes += f", attn_mask {tuple(mask)}"
    return Refusal(ValueError, f"{shapes}, but {rule}")


def _broken_rule(q: Shape, k: Shape, v: Shape, mask: Shape | None, enable_gqa: bool) -> str | None:
    if min(len(q), len(k), len(v)) < (3 if enable_gqa else 2):
        return "query, key and value must have at least 2 axes, and 3 with enable_gqa"
    if q[-1] != k[-1]:
        return "query and key must have one head dim"
    if k[-2] != v[-2]:
        return "key and value must have one length"
    has_four_axes = len(q) == len(k) == len(v) == 4
    if mask is None and has_four_axes and q[0] == k[0] == v[0] and q[1] == k[1] == v[1]:
        return None  # the common call, spared the host time of what follows
    outer_q, outer_k, outer_v = tuple(q)[:-2], tuple(k)[:-2], tuple(v)[:-2]
    if enable_gqa:
        for heads in (k[-3], v[-3]):
            if heads != q[-3] and (heads == 0 or q[-3] % heads != 0):
                return "the heads of key and of value must divide those of query"
        outer_k, outer_v = (*outer_k[:-1], q[-3]), (*outer_v[:-1], q[-3])
    outer = broadcast(outer_q, outer_k)
    if outer is None or broadcast(outer, outer_v) is None:
        return (
            "all but the last two axes of (..., heads, seq, dim) must broadcast; "
            "fewer key heads need enable_gqa"
        )
    if mask is not None:
        scores = (*outer, q[-2], k[-2])
        if len(mask) < 2 and len(q) == 4:  # PyTorch's fused kernels refuse it
            return "attn_mask must have at least 2 axes"
        if broadcast(scores, tuple(mask)) != scores:
            return "attn_mask must broadcast to the shape of the scores"
    return None


def broadcast(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...] | None:
    """Many times quicker than torch.broadcast_shapes, and raises nothing."""
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    sizes = []
    for x, y in zip(a, b, strict=True):
        if x != y and x != 1 and y != 1:
            return None
        sizes.append(y if x == 1 else x)
    return tuple(sizes)
