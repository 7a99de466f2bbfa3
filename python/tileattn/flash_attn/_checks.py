"""Refusals in flash-attn's terms."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from tileattn._arguments import type_name

_INDEX_DTYPES = (torch.int32, torch.int64)
_OPTION_NAMES = {
    "dropout": "dropout_p",
    "page_table": "block_table",
    "scale": "softmax_scale",
    "window": "window_size",
}


def renamed(error: TypeError | ValueError, names: Mapping[str, str]) -> TypeError | ValueError:
    """The library's refusal with the caller's names, so that nothing is checked twice."""
    names = {**_OPTION_NAMES, **names}
    message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))
    return TypeError(message) if isinstance(error, TypeError) else ValueError(message)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type_name(value)}, but it must be a torch.Tensor")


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


def check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but q is on {q.device}; they must share a device"
        )
