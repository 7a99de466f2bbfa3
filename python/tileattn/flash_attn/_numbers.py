"""Plain numbers from what flash-attn takes for them, such as tensors with one element."""

from __future__ import annotations

import operator
import reprlib
from typing import Any

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import check_storage
from tileattn._ops.torch.inputs import any_requires_grad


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
