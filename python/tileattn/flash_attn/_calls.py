"""Calls of the library that take, return and refuse as flash-attn's functions would."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tileattn._arguments import refusal
from tileattn._arrays.torch_tensors import check_storage
from tileattn._ops.torch.inputs import any_requires_grad, check_tensor, refuse_fp8

_INDEX_DTYPES = (torch.int32, torch.int64)
DIM_MULTIPLE = 8

_OPTION_NAMES = {
    "dropout": "dropout_p",
    "page_table": "block_table",
    "scale": "softmax_scale",
    "window": "window_size",
}


def attend(
    function: Callable[..., Any],
    tensors: tuple[Tensor, ...],
    options: dict[str, Any],
    return_attn_probs: bool,
    names: Mapping[str, str],
) -> Any:
    """`names` has the caller's name for each of the library's that differs."""
    check_tensor("q", tensors[0])
    refuse_fp8("k", tensors[1], "tileattn.flash_attn")
    return_lse = return_attn_probs is not False and as_flag("return_attn_probs", return_attn_probs)
    result = call_library(function, tensors, options, return_lse, names)
    return (*result, None) if return_lse else result


def call_library(
    function: Callable[..., Any],
    tensors: tuple[Tensor, ...],
    options: dict[str, Any],
    return_lse: bool,
    names: Mapping[str, str],
) -> Any:
    try:
        if torch._C._is_any_autocast_enabled() and _share_a_16_bit_dtype(*tensors[:3]):
            with torch.autocast("cuda" if tensors[0].is_cuda else "cpu", enabled=False):
                return function(*tensors, return_lse=return_lse, **options)
        return function(*tensors, return_lse=return_lse, **options)
    except (TypeError, ValueError) as error:
        raise renamed(error, names) from None


def on_padded_heads(
    function: Callable[..., Any], tensors: Sequence[Tensor | None], options: dict[str, Any]
) -> Any:
    """Calls function(copies, options), for a head dim that the GPU cannot address in a cache."""
    q: Any = tensors[0]
    dim = q.shape[-1]
    extra = -dim % DIM_MULTIPLE
    padded = [None if x is None else torch.nn.functional.pad(x, (0, extra)) for x in tensors]
    scale = dim**-0.5 if options["scale"] is None else options["scale"]
    out, lse = function(padded, {**options, "scale": scale, "return_lse": True})
    out = out[..., :dim].contiguous()
    return (out, lse) if options["return_lse"] else out


def _share_a_16_bit_dtype(q: Tensor, *others: object) -> bool:
    """flash-attn never casts those. From bfloat16 to float16, values could overflow."""
    dtypes = [getattr(other, "dtype", None) for other in others]
    return q.dtype in (torch.float16, torch.bfloat16) and dtypes == [q.dtype, q.dtype]


def renamed(error: TypeError | ValueError, names: Mapping[str, str]) -> TypeError | ValueError:
    """The library's refusal with the caller's names, so that nothing is checked twice."""
    names = {**_OPTION_NAMES, **names}
    parts = list(getattr(error, "parts", ()))
    parts[::2] = [names.get(name, name) for name in parts[::2]]
    return refusal(type(error), *parts) if parts else error


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    training: tuple[float, bool] | None = None,
) -> dict[str, Any]:
    """`training` is `dropout_p` and `deterministic`, which a call on a cache does not take."""
    if type(softcap) is not float:  # host time counts, so common arguments pass without a call
        softcap = as_number("softcap", softcap)
    try:
        cap = None if softcap is None or softcap <= 0 else softcap
    except (TypeError, ValueError, RuntimeError):  # the last two from an array of several numbers
        raise TypeError(
            f"softcap is {reprlib.repr(softcap)}, but it must be a number, with 0 for no cap"
        ) from None
    if isinstance(alibi_slopes, Tensor) and alibi_slopes.requires_grad:
        alibi_slopes = alibi_slopes.detach()  # flash-attn takes them, and gives them no gradient
    options: dict[str, Any] = {
        "scale": None if softmax_scale is None else as_number("softmax_scale", softmax_scale),
        "causal": causal if type(causal) is bool else as_flag("causal", causal),
        "window": _window(window_size),
        "softcap": cap,
        "alibi_slopes": alibi_slopes,
    }
    if training is not None:
        dropout_p, deterministic = training
        options["dropout"] = (
            dropout_p if type(dropout_p) is float else as_number("dropout_p", dropout_p)
        )
        if deterministic is not False:
            options["deterministic"] = as_flag("deterministic", deterministic) or None
    return options


def _window(window_size: Sequence[int]) -> tuple[int | None, int | None]:
    if type(window_size) is not tuple:
        check_storage(window_size=window_size)
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise TypeError(
            f"window_size is {reprlib.repr(window_size)}, but it must be a pair of integers "
            "(left, right), with -1 for an unbounded side"
        ) from None
    if type(left) is not int or type(right) is not int:
        left = as_integer("window_size[0]", left)
        right = as_integer("window_size[1]", right)
    return None if left < 0 else left, None if right < 0 else right


def unpack(name: str, packed: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Views of the parts, one for each letter of `name`."""
    check_axes(name, packed, axes)
    if packed.shape[-3] != len(name):
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)}, but it must be ({', '.join(axes)})"
        )
    check_storage(**{name: packed})
    # Unlike slices, whose gradients are each padded and then added, these are stacked once.
    return packed.unbind(-3)


def unpack_heads(qkv: Tensor, num_heads_q: int | None) -> tuple[slice, slice, slice]:
    """Where the heads of q, k and v lie in (batch, seqlen, nheads + 2 * nheads_k, headdim)."""
    check_axes("qkv", qkv, ("batch", "seqlen", "nheads + 2 * nheads_k", "headdim"))
    heads = as_integer("num_heads_q", num_heads_q, "an integer when qkv has four axes")
    kv_heads, odd = divmod(qkv.shape[2] - heads, 2)
    if heads <= 0 or kv_heads <= 0 or odd:
        raise ValueError(
            f"num_heads_q is {heads}, but it must be positive, and leave equally many of the "
            f"{qkv.shape[2]} heads of qkv to k and to v"
        )
    check_storage(qkv=qkv)
    return slice(heads), slice(heads, heads + kv_heads), slice(heads + kv_heads, None)


def as_number(name: str, value: Any) -> Any:
    """The element of a tensor or an array that has just one. Anything else stays as it is."""
    if type(value) is float or not hasattr(value, "shape") or any(n != 1 for n in value.shape):
        return value
    if isinstance(value, Tensor):
        if any_requires_grad([value]):
            raise ValueError(f"{name} requires grad, but it gets no gradient; pass {name}.detach()")
        check_storage(**{name: value})
    return value.item()


def as_integer(name: str, value: Any, accepted: str = "an integer") -> Any:
    if type(value) is int:
        return value
    number = as_number(name, value)
    if isinstance(number, (int, torch.SymInt)):
        return number
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"{name} is {reprlib.repr(value)}, but it must be {accepted}") from None


def as_flag(name: str, value: Any) -> bool:
    """flash-attn also takes integers and None."""
    if type(value) is bool:
        return value
    return value is not None and bool(as_integer(name, value, "True or False"))


def check_axes(name: str, tensor: Tensor, axes: tuple[str, ...]) -> None:
    if not isinstance(tensor, Tensor) or tensor.dim() != len(axes):
        check_tensor(name, tensor)
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but it must be ({', '.join(axes)})"
        )


def check_indices(name: str, indices: Tensor, count: int, q: Tensor) -> None:
    """For those that the adapter computes with, where a wrong shape could broadcast."""
    check_tensor(name, indices)
    if indices.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} has dtype {indices.dtype}, but it must be int32 or int64")
    if indices.shape != (count,):
        raise ValueError(f"{name} has shape {tuple(indices.shape)}, but it must be ({count},)")
    check_device(name, indices, q)


def count_sequences(name: str, offsets: Tensor, q: Tensor) -> int:
    check_axes(name, offsets, ("batch + 1",))
    check_indices(name, offsets, max(offsets.shape[0], 1), q)
    return offsets.shape[0] - 1


def check_same_rows(k_name: str, k: Tensor, v_name: str, v: Tensor) -> None:
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"{v_name} has shape {tuple(v.shape)}, "
            f"but all axes but its last must equal those of {k_name}, {tuple(k.shape)}"
        )


def check_same_dtype(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.dtype != other.dtype:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, but {other_name} has {other.dtype}; "
            "they must be equal"
        )


def check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but q is on {q.device}; they must share a device"
        )
