"""tileattn's arguments from flash-attn's."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tileattn._arrays.torch_tensors import check_storage
from tileattn.flash_attn._checks import check_axes
from tileattn.flash_attn._numbers import as_flag, as_integer, as_number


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
    except TypeError:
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
