"""The module of `layers.rotary`."""

from __future__ import annotations

import torch
from torch import Tensor

from tileattn.flash_attn.layers._functions import (
    apply_rotary_emb,
    apply_rotary_emb_kv_,
    apply_rotary_emb_qkv_,
)


class RotaryEmbedding(torch.nn.Module):
    """Rotates the first ``dim`` elements of q and k in place, with tables that it keeps.

    With ``scale_base`` it also scales them, as xPos does.
    """

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.inv_freq: Tensor
        self.register_buffer("inv_freq", self._frequencies(device), persistent=False)
        self._tables: tuple[Tensor, ...] = ()  # cos and sin for q, and then for k

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns qkv as ``apply_rotary_emb_qkv_`` does. With kv, qkv is q, and both are returned.

        The tables are made for ``max_seqlen`` positions. If ``seqlen_offset`` is a tensor, this
        call or an earlier one must give it.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        cos, sin, cos_k, sin_k = self._tables_for(qkv, max_seqlen)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _frequencies(self, device: torch.device | str | None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _tables_for(self, x: Tensor, positions: int | None) -> tuple[Tensor, ...]:
        if self._tables:
            kept = self._tables[0]
            positions = kept.shape[0] if positions is None else positions
            if positions <= kept.shape[0] and (kept.dtype, kept.device) == (x.dtype, x.device):
                return self._tables
        elif positions is None:
            raise ValueError("max_seqlen is None, but a tensor as seqlen_offset needs it")
        # Autograd cannot save a tensor of inference mode, and training may follow.
        with torch.inference_mode(False), torch.no_grad():
            self._tables = tuple(table.to(x.dtype) for table in self._new_tables(x, positions))
        return self._tables

    def _new_tables(self, x: Tensor, positions: int) -> tuple[Tensor, ...]:
        # Casting the module rounds the buffer, which would spoil the angles of late positions.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq.to(x.device) if is_exact else self._frequencies(x.device)
        steps = torch.arange(positions, dtype=torch.float32, device=x.device).unsqueeze(1)
        cos, sin = (steps * frequencies).cos(), (steps * frequencies).sin()
        if self.scale_base is None:
            cos, sin = cos.to(x.dtype), sin.to(x.dtype)
            return cos, sin, cos, sin
        decay = (self._fractions(x.device) + 0.4) / 1.4
        gain = decay ** ((steps - positions // 2) / self.scale_base)
        return cos * gain, sin * gain, cos / gain, sin / gain
