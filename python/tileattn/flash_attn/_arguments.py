"""tileattn's arguments from flash-attn's."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tileattn._arguments import as_bool
from tileattn.flash_attn._checks import check_axes


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    training: tuple[float, bool] | None = None,
) -> dict[str, Any]:
    """`training` is `dropout_p` and `deterministic`, which a call on a cache does not take."""
    try:
        left, right = window_size
        window = (None if left < 0 else left, None if right < 0 else right)
    except (TypeError, ValueError):
        raise TypeError(
            f"window_size is {reprlib.repr(window_size)}, but it must be a pair of integers "
            "(left, right), with -1 for an unbounded side"
        ) from None
    try:
        cap = None if softcap is None or softcap <= 0 else softcap
    except TypeError:
        raise TypeError(
            f"softcap is {reprlib.repr(softcap)}, but it must be a number, with 0 for no cap"
        ) from None
    if isinstance(alibi_slopes, Tensor) and alibi_slopes.requires_grad:
        alibi_slopes = alibi_slopes.detach()  # flash-attn takes them, and gives them no gradient
    options: dict[str, Any] = {
        "scale": softmax_scale,
        "causal": causal if type(causal) is bool else as_flag("causal", causal),
        "window": window,
        "softcap": cap,
        "alibi_slopes": alibi_slopes,
    }
    if training is not None:
        options["dropout"], deterministic = training
        if deterministic is not False:
            options["deterministic"] = as_flag("deterministic", deterministic) or None
    return options


def as_flag(name: str, value: object) -> bool:
    """flash-attn also takes 0, 1 and None."""
    return bool(value) if value is None or isinstance(value, int) else as_bool(name, value)


def unpack(name: str, packed: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Views of the parts, one for each letter of `name`."""
    check_axes(name, packed, axes)
    if packed.shape[-3] != len(name):
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)}, but it must be ({', '.join(axes)})"
        )
    # Unlike slices, whose gradients are each padded and then added, these are stacked once.
    return packed.unbind(-3)
