"""What a workload has beyond its shape. Arguments, reference, FLOPs and peers follow from this."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal

Window = tuple[int | None, int | None]


@dataclass(frozen=True)
class Features:
    dim_v: int | None = None
    packed: tuple[int, ...] = ()  # the lengths of the sequences that fill the shape's one sample
    window: Window | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    bias: bool = False  # (1, heads, seq_q, seq_k)
    # "padding" is (batch, 1, 1, seq_k) and keeps all; "random" has seq_q rows and keeps half.
    mask: Literal["padding", "random"] | None = None
    key_range: bool = False  # keeps all
    page_size: int | None = None  # k and v are a cache of shuffled pages
    # With a cache, each request's own length. The shape holds the longest.
    seqlens_q: tuple[int, ...] = ()  # q is packed
    seqlens_k: tuple[int, ...] = ()
    backward: bool = False  # the gradients of q, k and v are timed, and the output is not
    deterministic: bool = False

    @property
    def names(self) -> list[str]:
        """Of those that are on."""
        return [field.name for field in fields(self) if getattr(self, field.name)]

    def __str__(self) -> str:
        return " ".join(map(self._word_for, self.names))

    def _word_for(self, name: str) -> str:
        value = len(self.packed) if name == "packed" else getattr(self, name)
        if name in ("seqlens_q", "seqlens_k"):
            value = f"{min(getattr(self, name))}..{max(getattr(self, name))}"
        elif isinstance(value, tuple):
            value = ",".join(map(str, value)).lower()
        elif isinstance(value, float):
            value = f"{value:g}"
        return name if value is True else f"{name}={value}"
