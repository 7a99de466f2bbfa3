"""The problems to time: a shape with its features, and the built-in suites."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tileattn import _core
from tileattn._ops.shape import Shape

Window = tuple[int | None, int | None]

_MOST_QUERIES_OF_A_DECODE = 8


@dataclass(frozen=True)
class Features:
    dim_v: int | None = None
    packed: tuple[int, ...] = ()  # the lengths of the sequences that fill the shape's batch of one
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


@dataclass(frozen=True)
class Workload:
    shape: Shape
    features: Features = field(default_factory=Features)
    name_in_suite: str = ""

    def __str__(self) -> str:
        return f"{self.shape} {self.features}".rstrip()

    @property
    def name(self) -> str:
        """A user's shape is its own name."""
        return self.name_in_suite or str(self)

    def title(self, name_width: int = 0) -> str:
        return f"{self.name:<{name_width}}  {self}" if self.name_in_suite else str(self)

    @property
    def dim_v(self) -> int:
        return self.features.dim_v or self.shape.dim

    @property
    def seqlens_q(self) -> tuple[int, ...]:
        return self.features.seqlens_q or (self.shape.seq_q,) * self.shape.batch

    @property
    def seqlens_k(self) -> tuple[int, ...]:
        return self.features.seqlens_k or (self.shape.seq_k,) * self.shape.batch

    @property
    def page_counts(self) -> list[int]:
        assert self.features.page_size
        return [-(-keys // self.features.page_size) for keys in self.seqlens_k]

    def page_table(self) -> NDArray[np.int32]:
        """Shuffled, and the same at every call. Entries past a request's length name page 0."""
        counts = np.array(self.page_counts)
        used = np.arange(counts.max()) < counts[:, None]
        table = np.zeros(used.shape, np.int32)
        table[used] = np.random.default_rng(2).permutation(int(counts.sum()))
        return table

    @property
    def input_sizes(self) -> list[tuple[int, ...]]:
        """Of q, k and v."""
        shape, features = self.shape, self.features
        batch = () if features.packed else (shape.batch,)
        queries = (sum(features.seqlens_q),) if features.seqlens_q else (*batch, shape.seq_q)
        keys = (*batch, shape.seq_k)
        if features.page_size:
            keys = (sum(self.page_counts), features.page_size)
        return [
            (*queries, shape.heads, shape.dim),
            (*keys, shape.kv_heads, shape.dim),
            (*keys, shape.kv_heads, self.dim_v),
        ]

    @property
    def flops(self) -> float:
        """Of the two GEMMs, or the backward's five. A mask tensor does not lower the count."""
        shape, packed = self.shape, self.features.packed
        left, right = self.features.window or (None, None)
        pairs = sum(
            _core.visible_pairs(seq_q, seq_k, left, 0 if shape.causal else right)
            for seq_q, seq_k in zip(packed or self.seqlens_q, packed or self.seqlens_k, strict=True)
        )
        gemms = 5 if self.features.backward else 2
        return gemms * shape.heads * pairs * (shape.dim + self.dim_v)

    @property
    def kv_bytes(self) -> int | None:
        """Of K and V, where reading them bounds the speed: in a decode."""
        shape = self.shape
        if not self.features.page_size or shape.seq_q > _MOST_QUERIES_OF_A_DECODE:
            return None
        elements = sum(self.seqlens_k) * shape.kv_heads * (shape.dim + self.dim_v)
        return elements * (4 if shape.dtype == "fp32" else 2)


def self_attention(
    batch: int,
    seq: int,
    heads: int,
    dim: int,
    causal: bool = False,
    *,
    kv_heads: int | None = None,
    dtype: str = "bf16",
    **features: Any,
) -> Workload:
    shape = Shape(dtype, batch, seq, seq, heads, kv_heads or heads, dim, causal)
    return Workload(shape, Features(**features))


def _on_a_cache(batch: int, seq_q: int, seq_k: int, **features: Any) -> Workload:
    """With the heads of Llama 3 8B."""
    shape = Shape("bf16", batch, seq_q, seq_k, 32, 8, 128, causal=True)
    return Workload(shape, Features(page_size=16, **features))


_MASKS = {"none": False, "causal": True}
_DOCUMENTS = (37, 5210, 812, 96, 2048, 311, 1, 1530, 64, 2900, 450, 129, 1024, 700, 73, 999)
_REQUESTS = (65536, 300, 1200, 40, 8000, 512, 2500, 17, 900, 20000, 128, 3100, 640, 77, 1500, 4096)
_SCORE_MODIFIERS: dict[str, dict[str, Any]] = {
    "plain": {},
    "softcap": {"softcap": 50.0},
    "alibi": {"alibi": True},
    "sinks": {"sinks": True},
}

SUITES = {
    "classic": {
        f"s{seq}": self_attention(min(16, 65536 // seq), seq, 16, 128)
        for seq in (512, 1024, 2048, 4096, 8192, 16384)
    },
    # 16k tokens of a model 2,048 wide, as in the FlashAttention papers.
    "dense": {
        f"d{dim}-{mask}-s{seq}": self_attention(16384 // seq, seq, 2048 // dim, dim, causal)
        for dim in (64, 128, 256)
        for mask, causal in _MASKS.items()
        for seq in (512, 2048, 8192, 16384)
    },
    "models": {
        "llama8b-8k": self_attention(2, 8192, 32, 128, causal=True, kv_heads=8),
        "llama1b-2k": self_attention(8, 2048, 32, 64, causal=True, kv_heads=8),
        "gpt2-1k": self_attention(16, 1024, 12, 64, causal=True),
        "window1k-16k": self_attention(
            1, 16384, 32, 128, causal=True, kv_heads=8, window=(1023, 0)
        ),
        "image-dit-4608": self_attention(1, 4608, 24, 128),
        "vit-197": self_attention(256, 197, 16, 64),
        "cross-77": Workload(replace(self_attention(8, 4096, 10, 64).shape, seq_k=77)),
        "packed-docs": self_attention(
            1, sum(_DOCUMENTS), 32, 128, causal=True, kv_heads=8, packed=_DOCUMENTS
        ),
    },
    "features": {
        **{
            f"{name}{suffix}": self_attention(2, 8192, 16, 128, causal, **modifier)
            for suffix, causal in (("", False), ("-causal", True))
            for name, modifier in _SCORE_MODIFIERS.items()
        },
        "bias": self_attention(2, 8192, 16, 128, bias=True),
        "padding-mask": self_attention(2, 8192, 16, 128, mask="padding"),
        "random-mask": self_attention(2, 8192, 16, 128, mask="random"),
        "key-range": self_attention(2, 8192, 16, 128, key_range=True),
        "d192-v128": self_attention(2, 8192, 16, 192, dim_v=128),
        "d192-v128-causal": self_attention(2, 8192, 16, 192, causal=True, dim_v=128),
        "d512": self_attention(2, 8192, 4, 512),
    },
    "decode": {
        **{f"b1-k{keys}": _on_a_cache(1, 1, keys) for keys in (1024, 32768, 131072)},
        "b16-k4096": _on_a_cache(16, 1, 4096),
        "b64-k4096": _on_a_cache(64, 1, 4096),
        "b256-k1024": _on_a_cache(256, 1, 1024),
        "ragged": _on_a_cache(len(_REQUESTS), 1, max(_REQUESTS), seqlens_k=_REQUESTS),
        "speculative-4": _on_a_cache(32, 4, 4096),
    },
    "serving": {
        "prefill-paged": _on_a_cache(1, 8192, 8192),
        "prefill-dense": self_attention(1, 8192, 32, 128, causal=True, kv_heads=8),
        "mixed": _on_a_cache(65, 4096, 4096, seqlens_q=(4096, *[1] * 64)),
        "mixed-chunk": _on_a_cache(1, 4096, 4096),
        "mixed-decodes": _on_a_cache(64, 1, 4096),
    },
    "cpu": {
        f"{dtype}-{mask}": self_attention(1, 2048, 8, 128, causal, dtype=dtype)
        for dtype in ("fp32", "bf16")
        for mask, causal in _MASKS.items()
    },
}

# Batch, length, heads and head dim of what runs when nothing is asked for.
QUICK_SIZES = {
    "cuda": [(8, 1024, 16, 64), (2, 4096, 16, 128), (1, 8192, 8, 256)],
    "cpu": [(2, 512, 8, 64), (1, 2048, 8, 128)],
}
LADDER_SIZES = (16, 4096, 16, 128)


def suite_workloads(suites: Iterable[str], dtype: str | None) -> list[Workload]:
    """A dtype replaces the suite's own, except in the CPU's suite, which has a choice of them."""
    return [
        Workload(
            replace(each.shape, dtype=dtype or each.shape.dtype), each.features, f"{suite}/{name}"
        )
        for suite in dict.fromkeys(suites)
        for name, each in SUITES[suite].items()
        if suite != "cpu" or dtype in (None, each.shape.dtype)
    ]


def matching(workloads: list[Workload], patterns: list[str]) -> list[Workload]:
    """Those that any pattern names, with or without the suite."""

    def matches(workload: Workload, pattern: str) -> bool:
        names = (workload.name, workload.name.partition("/")[2])
        return any(fnmatchcase(name, pattern.strip().lower()) for name in names)

    for pattern in patterns:
        if not any(matches(workload, pattern) for workload in workloads):
            raise ValueError(f"--only {pattern!r} matches no workload; --list shows their names")
    return [each for each in workloads if any(matches(each, pattern) for pattern in patterns)]
