"""Calls of the library that return and refuse as flash-attn's functions would."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tileattn._ops.torch.inputs import check_tensor
from tileattn.flash_attn._numbers import as_flag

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
    return_lse = return_attn_probs is not False and as_flag("return_attn_probs", return_attn_probs)
    try:
        if torch._C._is_any_autocast_enabled() and _share_a_16_bit_dtype(*tensors[:3]):
            with torch.autocast("cuda" if tensors[0].is_cuda else "cpu", enabled=False):
                result = function(*tensors, return_lse=return_lse, **options)
        else:
            result = function(*tensors, return_lse=return_lse, **options)
    except (TypeError, ValueError) as error:
        raise renamed(error, names) from None
    return (*result, None) if return_lse else result


def _share_a_16_bit_dtype(q: Tensor, *others: object) -> bool:
    """flash-attn never casts those. From bfloat16 to float16, values could overflow."""
    dtypes = [getattr(other, "dtype", None) for other in others]
    return q.dtype in (torch.float16, torch.bfloat16) and dtypes == [q.dtype, q.dtype]


def renamed(error: TypeError | ValueError, names: Mapping[str, str]) -> TypeError | ValueError:
    """The library's refusal with the caller's names, so that nothing is checked twice."""
    names = {**_OPTION_NAMES, **names}
    # A word in quotes is a value that the caller passed.
    message = re.sub(r"(?<!')\b\w+", lambda word: names.get(word[0], word[0]), str(error))
    return TypeError(message) if isinstance(error, TypeError) else ValueError(message)
