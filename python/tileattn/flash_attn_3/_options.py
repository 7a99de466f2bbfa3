"""FlashAttention-3's options as the library's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tileattn._arrays.torch_tensors import is_fp8
from tileattn.flash_attn._calls import as_integer, score_options

NAMES = {
    "q_scale": "q_descale",
    "k_scale": "k_descale",
    "v_scale": "v_descale",
    "page_table": "page_table",
}
_LONGEST_SEQUENCE = 2**30


def mask_and_score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    attention_chunk: int,
    softcap: float,
) -> dict[str, Any]:
    options = score_options(softmax_scale, causal, window_size, softcap, None)
    return within_chunks(options, as_integer("attention_chunk", attention_chunk))


def within_chunks(options: dict[str, Any], chunk: int) -> dict[str, Any]:
    if chunk <= 0:
        return options
    size = min(chunk, _LONGEST_SEQUENCE)
    # The window hides nothing more, but a decode divides only the keys within it among the SMs.
    window = tuple(size - 1 if side is None else min(side, size - 1) for side in options["window"])
    return options | {"window": window, "mask_mod": lambda b, h, p, j: p // size == j // size}


def add_descales(
    options: dict[str, Any],
    q: Tensor,
    k: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> None:
    """As in FlashAttention-3, they are ignored for 16-bit tensors. Servers pass them regardless."""
    if is_fp8(k):
        options.update(k_scale=k_descale, v_scale=v_descale)
        if is_fp8(q):
            options["q_scale"] = q_descale
