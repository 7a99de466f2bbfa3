"""What happens to a call's tensors before autograd sees them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileattn._arguments import refusal, wrong_type
from tileattn._arrays.dtypes import CAPTURED
from tileattn._arrays.torch_tensors import check_storage, is_fp8
from tileattn._ops.call import DIFFERENTIABLE_COUNT, FUNCTIONS, PAGED, Call, named_arguments

# FP8 keeps its dtype, because it comes with scales.
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a torch.Tensor")


def refuse_fp8(name: str, keys: object, interface: str) -> None:
    """For an interface without scales. Queries and values can be FP8 only if the keys are."""
    if is_fp8(keys):
        text = f" has dtype float8_e4m3fn, but {interface} takes no FP8; convert the inputs"
        raise refusal(TypeError, name, text)


def autocast(tensors: Sequence[Any], device_type: str) -> list[Any]:
    """As torch casts the inputs of its own attention."""
    check_storage(q=tensors[0], k=tensors[1], v=tensors[2])
    dtype = torch.get_autocast_dtype(device_type)
    return [tensor.to(dtype) if _is_castable(tensor) else tensor for tensor in tensors]


def under_autocast(call: Call) -> Call:
    """The call itself where autocast is off. It never casts a cache, or the inputs of an `out`."""
    device_type = "cuda" if call.q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type) or call.kind == PAGED or call.out is not None:
        return call
    return Call(*autocast(call[:3], device_type), *call[3:])


def any_requires_grad(arguments: Iterable[object]) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


def differentiable(call: Call) -> tuple[Any, ...]:
    """q, k, v, the bias, the sinks, and then the tensors that score_mod captures."""
    leading = call[:DIFFERENTIABLE_COUNT]
    return leading if call.score_mod is None else (*leading, *call.score_mod.arrays)


def named_tensors(call: Call) -> Iterable[tuple[str, Any]]:
    """The arguments, with a function's arrays in its place."""
    for name, value in named_arguments(call):
        if name in FUNCTIONS and value is not None:
            yield from ((CAPTURED[name], array) for array in value.arrays)
        else:
            yield name, value


def refuse_missing_gradients(call: Call) -> None:
    """Refuses a call that would cut a tensor off from its gradient."""
    if call.kind == PAGED:
        refuse_gradients("attention_paged", named_tensors(call))
    elif is_fp8(call.k):
        refuse_gradients("attention on float8_e4m3fn", named_tensors(call))
    elif call.key_indices is not None:
        refuse_gradients("attention with key_indices", named_tensors(call))
    if call.alibi_slopes is not None and any_requires_grad([call.alibi_slopes]):
        raise ValueError(
            "alibi_slopes requires grad, but the slopes get no gradient; "
            "pass alibi_slopes.detach(), or learn them through bias"
        )
    if call.out is not None and any_requires_grad([call.out, *differentiable(call)]):
        raise ValueError(
            "out is given and a tensor requires grad, but a call with out has no gradients; "
            "leave out unset, or call it under torch.no_grad()"
        )


def refuse_gradients(function: str, arguments: Iterable[tuple[str, object]]) -> None:
    for name, value in arguments:
        if value is not None and any_requires_grad([value]):
            raise refusal(
                ValueError,
                name,
                f" requires grad, but {function} is for inference only; "
                "call it under torch.no_grad() or torch.inference_mode()",
            )


def _is_castable(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _CASTABLE
