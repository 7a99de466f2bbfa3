"""The `indices` of models that choose keys by top-k, as options of `attention`.

An index chooses its key once however often it appears, and one that is out of range chooses none.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileattn._ops.torch.inputs import any_requires_grad

# Queries that share each tile of keys make a masked key so much cheaper than a gathered one.
_GATHER_COST = 64
_SHARING_QUERIES = 256


def gathers(indices: Tensor, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    """Whether `key_indices` can take them, and would not be slower than a mask."""
    if indices.ndim != 3 or options["dropout"] or any_requires_grad([q, k, v, *options.values()]):
        return False
    if "mask_mod" in options:
        return False
    if options["batch_invariant"]:  # inference must then have the bits of training
        return False
    if not q.is_cuda or q.shape[1] < _SHARING_QUERIES:
        return True
    return bool(k.shape[1] * (q.shape[2] // k.shape[2]) >= _GATHER_COST * indices.shape[2])


def as_key_indices(indices: Tensor, seq_k: int) -> Tensor:
    ordered = indices.sort().values
    is_new = torch.diff(ordered, prepend=ordered[..., :1] - 1) != 0
    return torch.where(is_new & (ordered < seq_k), ordered, -1)


def as_mask(indices: Tensor, seq_k: int) -> Tensor:
    indices = torch.where((indices >= 0) & (indices < seq_k), indices, seq_k).long()
    chosen = indices.new_zeros((*indices.shape[:-1], seq_k + 1), dtype=torch.bool)
    chosen = chosen.scatter(-1, indices, True)[..., :seq_k]
    return chosen[:, None] if chosen.ndim == 3 else chosen
