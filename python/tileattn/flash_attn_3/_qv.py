"""`qv` adds qv·v to each score q·k. That is attention on the heads (qv, q) and (v, k)."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import check_storage, is_wrapper
from tileattn._ops.torch import traced
from tileattn._ops.torch.inputs import any_requires_grad, check_tensor, refuse_fp8
from tileattn.flash_attn._calls import check_device, check_same_dtype, check_same_rows


def check_qv(qv: Tensor, q: Tensor, k: Tensor, v: Tensor, suffix: str = "") -> None:
    """`suffix` ends the names of k and v."""
    k_name, v_name = f"k{suffix}", f"v{suffix}"
    for name, tensor in [("qv", qv), (k_name, k), (v_name, v)]:
        check_tensor(name, tensor)
        check_device(name, tensor, q)
    refuse_fp8(k_name, k, "a call with qv")
    check_same_rows(k_name, k, v_name, v)
    if min(q.dim(), k.dim()) < 3 or k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"q and {k_name} have the shapes {tuple(q.shape)} and {tuple(k.shape)}, "
            "but they must have tokens and heads, and share a headdim"
        )
    if qv.shape != (shape := (*q.shape[:-1], v.shape[-1])):
        raise ValueError(f"qv has shape {tuple(qv.shape)}, but it must be {shape}")
    check_same_dtype("qv", qv, "q", q)
    check_same_dtype(v_name, v, k_name, k)
    check_storage(q=q, qv=qv, **{k_name: k, v_name: v})


def join(qv: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values of the joined heads."""
    return _in_place(qv, q, k, v) or _values_first(qv, q, torch.cat([v, k], dim=-1))


def join_caches(
    qv: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The same, with a page table for them. A copy has only the pages that the table names."""
    if (joined := _in_place(qv, q, k_cache, v_cache)) is not None:
        return *joined, table
    warnings.warn(
        "with qv, flash_attn_with_kvcache copies the batch's pages of both caches in every call; "
        "to avoid that, pass cache[..., headdim_v:] as k_cache "
        "and cache[..., :headdim_v] as v_cache",
        stacklevel=1,
    )
    if table is not None and table.numel() < k_cache.shape[0]:
        # Entries past a sequence's length may hold anything, and a missing page stays missing.
        pages = table.clamp(0, k_cache.shape[0] - 1)
        k_cache, v_cache = k_cache[pages.flatten()], v_cache[pages.flatten()]
        places = torch.arange(table.numel(), device=table.device).view(table.shape)
        table = places.where(pages == table, -1)
    return *_values_first(qv, q, torch.cat([v_cache, k_cache], dim=-1).contiguous()), table


def _values_first(qv: Tensor, q: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """This is latent attention, which reads the values' columns once."""
    return torch.cat([qv, q], dim=-1), keys, keys[..., : qv.shape[-1]]


def _in_place(qv: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """None unless k and v are neighbouring columns of one tensor."""
    # A tracer may move tensors, and autograd would drop the gradient beyond the first one's end.
    if traced.is_recorded() or any_requires_grad((k, v)) or is_wrapper(k) or is_wrapper(v):
        return None
    strides = zip(k.shape[:-1], k.stride(), v.stride(), strict=False)
    if k.stride(-1) != 1 or v.stride(-1) != 1 or any(n > 1 and a != b for n, a, b in strides):
        return None
    if k.untyped_storage().data_ptr() != v.untyped_storage().data_ptr():
        return None
    shape = (*k.shape[:-1], k.shape[-1] + v.shape[-1])
    gap = k.storage_offset() - v.storage_offset()
    if gap == v.shape[-1]:
        return _values_first(qv, q, v.as_strided(shape, v.stride()))
    if gap == -k.shape[-1]:
        return torch.cat([q, qv], dim=-1), k.as_strided(shape, k.stride()), v
    return None
