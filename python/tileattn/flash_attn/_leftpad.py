"""Caches whose sequences start after some padding, as caches with a page for each token."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tileattn.flash_attn._calls import check_same_rows


def without_left_padding(
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    slots: Tensor | None,
    cache_leftpad: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Both caches, the lengths and a page table that starts at each sequence's first token.

    `slots`, (batch, 1), has each sequence's index in the caches.
    """
    (sequences, capacity), device = k_cache.shape[:2], lengths.device
    k_pages, v_pages, sequence_step, token_step = _as_pages(k_cache, v_cache)
    is_inside = lengths <= capacity
    if slots is None:
        slots = torch.arange(lengths.shape[0], device=device)
    else:
        slots = slots.squeeze(1).long()
        is_inside &= slots == slots.clamp(0, sequences - 1)
    # A sequence that is out of range must not reach into its neighbours. It gets pages that do not
    # exist and keeps its length, so that the library treats it as it would without left padding.
    starts = torch.minimum(cache_leftpad, lengths).clamp_(min=0) * is_inside
    firsts = torch.add(slots * sequence_step, starts, alpha=token_step)
    firsts = firsts.where(is_inside, -1 - capacity * token_step)
    table = torch.add(firsts.unsqueeze(1), torch.arange(capacity, device=device), alpha=token_step)
    return k_pages, v_pages, lengths - starts, table


def paged_without_left_padding(
    k_cache: Tensor, v_cache: Tensor, lengths: Tensor, table: Tensor, cache_leftpad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same for paged caches."""
    pages, page_size = k_cache.shape[:2]
    capacity = table.shape[1] * page_size
    k_pages, v_pages, page_step, token_step = _as_pages(k_cache, v_cache)
    starts = torch.minimum(cache_leftpad, lengths).clamp_(min=0) * (lengths <= capacity)
    tokens = starts.long().unsqueeze(1) + torch.arange(capacity, device=lengths.device)
    tokens.clamp_(max=capacity - 1)
    page = table.gather(1, tokens // page_size).long()
    rows = page * page_step + tokens % page_size * token_step
    return k_pages, v_pages, lengths - starts, rows.where((page >= 0) & (page < pages), -1)


def _as_pages(k_cache: Tensor, v_cache: Tensor) -> tuple[Tensor, Tensor, int, int]:
    """Both caches' pages, and how many lie between two sequences and between two tokens."""
    check_same_rows("k_cache", k_cache, "v_cache", v_cache)
    sequences, capacity = k_cache.shape[:2]
    strides = k_cache.stride()[:2]
    # A compiler may move a tensor, and need not keep the gaps that as_strided would count on.
    is_fixed = not torch.compiler.is_compiling()
    if not (is_fixed and strides == v_cache.stride()[:2] and any(strides) and k_cache.numel()):
        return k_cache.flatten(0, 1).unsqueeze(1), v_cache.flatten(0, 1).unsqueeze(1), capacity, 1

    # Every token starts at a multiple of this, in any layout. Pages between tokens are never read.
    stride = math.gcd(*strides)
    sequence_step, token_step = strides[0] // stride, strides[1] // stride
    pages = (sequences - 1) * sequence_step + (capacity - 1) * token_step + 1
    k_pages, v_pages = (
        cache.as_strided((pages, 1, *cache.shape[2:]), (stride, stride, *cache.stride()[2:]))
        for cache in (k_cache, v_cache)
    )
    return k_pages, v_pages, sequence_step, token_step
