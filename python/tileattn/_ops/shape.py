"""An attention call without its tensors."""

from __future__ import annotations

from dataclasses import dataclass

from tileattn import _core


@dataclass(frozen=True)
class Shape:
    dtype: str
    batch: int
    seq_q: int
    seq_k: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool

    def on_gpu(self) -> _core.Shape:
        """Refuses a shape that no GPU kernel takes."""
        sizes = (self.batch, self.seq_q, self.seq_k, self.heads, self.kv_heads, self.dim)
        if max(map(abs, sizes)) >= 2**62:
            raise ValueError(f"the shape {self} has a size that no memory holds")
        return _core.Shape(self.dtype, *sizes, self.causal)

    def __str__(self) -> str:
        parts = [f"({self.batch}, {self.seq_q}, {self.heads}, {self.dim})", self.dtype]
        if self.seq_k != self.seq_q:
            parts.append(f"seq_k={self.seq_k}")
        if self.kv_heads != self.heads:
            parts.append(f"kv_heads={self.kv_heads}")
        return " ".join([*parts, "causal"] if self.causal else parts)
