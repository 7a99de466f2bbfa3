"""The problems to time: a shape with its features."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tileattn import _core
from tileattn._ops.shape import Shape

Window = tuple[int | None, int | None]

_MOST_QUERIES_OF_A_DECODE = 8
_ELEMENT_BYTES = {"e4m3": 1, "fp16": 2, "bf16": 2, "fp32": 4}
# They differ, so that the check notices a mix-up. Each puts 448 beyond five standard deviations.
FP8_SCALES = {"q": 0.013, "k": 0.017, "v": 0.021}


@dataclass(frozen=True)
class Features:
    dim_v: int | None = None
    packed: tuple[int, ...] = ()  # the lengths of the sequences that fill the shape's batch of one
    window: Window | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    bias: bool = False  # (1, heads, seq_q, seq_k)
    learned: bool = False  # the backward also gives the bias its gradient
    # "padding" is (batch, 1, 1, seq_k) and keeps all; "random" has seq_q rows and keeps half.
    mask: Literal["padding", "random"] | None = None
    key_range: bool = False  # keeps all
    page_size: int | None = None  # k and v are a cache of shuffled pages
    # With a cache, each request's own length. The shape holds the longest.
    seqlens_q: tuple[int, ...] = ()  # q is packed
    seqlens_k: tuple[int, ...] = ()
    fp8: Literal["kv", "qkv"] | None = None  # the inputs that are e4m3; the shape has out's dtype
    latent: bool = False  # v is the first dim_v columns of k
    top_k: int | None = None  # each query names so many random keys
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
    series: str = ""  # workloads that share one differ in a single size, which grows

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

    def key_indices(self) -> NDArray[np.int32]:
        """Each query's are a run of one shuffled order, so that they are distinct."""
        shape, random = self.shape, np.random.default_rng(3)
        assert self.features.top_k
        starts = random.integers(shape.seq_k, size=(shape.batch, shape.seq_q, 1))
        order = random.permutation(shape.seq_k).astype(np.int32)
        return order.take(starts + np.arange(self.features.top_k), mode="wrap")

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
    def scales(self) -> dict[str, float]:
        """Of those of q, k and v that are e4m3."""
        scales = {name: FP8_SCALES[name] for name in self.features.fp8 or ""}
        return scales | {"v": scales["k"]} if scales and self.features.latent else scales

    @property
    def input_dtypes(self) -> list[str]:
        return ["e4m3" if name in self.scales else self.shape.dtype for name in "qkv"]

    @property
    def input_bytes(self) -> int:
        inputs = [*zip(self.input_sizes, self.input_dtypes, strict=True)]
        if self.features.latent:
            inputs.pop()
        return sum(math.prod(sizes) * _ELEMENT_BYTES[dtype] for sizes, dtype in inputs)

    @property
    def flops(self) -> float:
        """Of the two GEMMs, or the backward's five. A mask tensor does not lower the count."""
        shape, packed = self.shape, self.features.packed
        left, right = self.features.window or (None, None)
        pairs = sum(
            _core.visible_pairs(seq_q, seq_k, left, 0 if shape.causal else right)
            for seq_q, seq_k in zip(packed or self.seqlens_q, packed or self.seqlens_k, strict=True)
        )
        if top_k := self.features.top_k:
            pairs = sum(self.seqlens_q) * top_k
        gemms = 5 if self.features.backward else 2
        return gemms * shape.heads * pairs * (shape.dim + self.dim_v)

    @property
    def kv_bytes(self) -> int | None:
        """Of K and V, where reading them bounds the speed: in a decode."""
        shape = self.shape
        if not self.features.page_size or shape.seq_q > _MOST_QUERIES_OF_A_DECODE:
            return None
        top_k = self.features.top_k
        keys = top_k * sum(self.seqlens_q) if top_k else sum(self.seqlens_k)
        elements = keys * shape.kv_heads * (shape.dim + (0 if self.features.latent else self.dim_v))
        return elements * _ELEMENT_BYTES[self.input_dtypes[1]]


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
