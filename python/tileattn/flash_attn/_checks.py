"""Refusals in flash-attn's terms."""

from __future__ import annotations

import torch
from torch import Tensor

from tileattn._ops.torch.inputs import check_tensor

_INDEX_DTYPES = (torch.int32, torch.int64)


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
