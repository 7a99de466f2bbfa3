"""From PyTorch's (..., heads, seq, dim) to the kernels' (batch, seq, heads, dim), and back."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tileattn._ops.attention import attention

Options = tuple[bool, int, float | None, float]  # causal, q_offset, scale, dropout


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    """The shapes have been checked."""
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    is_common = (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and q_shape[1] >= k_shape[1] == v_shape[1]
        and q.numel() != 0
        and v.numel() != 0
    )
    return (_attend_four_axes if is_common else _attend_any_axes)(q, k, v, mask, options)


def _attend_four_axes(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> Tensor:
    """A contiguous q gets a contiguous output as in PyTorch, because callers `view` it."""
    if not q.is_contiguous():
        return _attend_transposed(q, k, v, mask, options)
    batch, heads, seq_q, dim = q.shape
    _, kv_heads, seq_k, dim_v = v.shape
    if mask is not None or heads != kv_heads or not (k.is_contiguous() and v.is_contiguous()):
        return _attend_transposed(q, k, v, mask, options).contiguous()
    # With each head as a sequence, the output and the gradients have that layout without a copy.
    sequences = batch * heads
    q, k = q.view(sequences, seq_q, 1, dim), k.view(sequences, seq_k, 1, dim)
    out = _run(q, k, v.view(sequences, seq_k, 1, dim_v), None, options)
    return out.view(batch, heads, seq_q, dim_v)


def _attend_transposed(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> Tensor:
    out = _run(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, options)
    return out.transpose(1, 2)


def _run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    causal, q_offset, scale, dropout = options
    is_boolean = mask is not None and mask.dtype == torch.bool
    return attention(
        q,
        k,
        v,
        causal=causal,
        q_offset=q_offset if causal else None,
        scale=scale,
        dropout=dropout,
        mask=mask if is_boolean else None,
        bias=None if is_boolean else mask,
    )


def _attend_any_axes(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> Tensor:
    out_rank = max(q.dim(), k.dim(), v.dim())
    rank = max(out_rank, 4)
    q, k, v = _with_rank(q, rank), _with_rank(k, rank), _with_rank(v, rank)
    mask = None if mask is None else _with_rank(mask, rank)
    *outer, heads = (_joint_size(q, k, v, axis) for axis in range(rank - 2))
    shape = (*outer, heads, q.shape[-2], v.shape[-1])
    if math.prod(shape) == 0 or k.shape[-2] == 0:
        return _zeros(shape[rank - out_rank :], q, k, v, mask)
    if q.shape[-1] == 0:  # all products are 0, but the kernels need something to multiply
        q, k = torch.nn.functional.pad(q, (0, 1)), torch.nn.functional.pad(k, (0, 1))

    k, v = _with_equal_heads(k, v, heads)
    q = q.expand(*outer, heads, -1, -1)
    k, v = k.expand(*outer, -1, -1, -1), v.expand(*outer, -1, -1, -1)
    to_heads = _axes_that_join_the_heads(outer, mask)
    to_batch = [axis for axis in range(rank - 3) if axis not in to_heads]
    order = [*to_batch, *to_heads, rank - 3, rank - 2, rank - 1]

    def fold(tensor: Tensor) -> Tensor:
        batch = math.prod([tensor.shape[axis] for axis in to_batch])
        return tensor.permute(order).reshape(batch, -1, *tensor.shape[-2:])

    mask = None if mask is None else fold(mask)
    out = _attend_four_axes(fold(q), fold(k), fold(v), mask, options)
    out = out.reshape([shape[axis] for axis in order])
    out = out.permute([order.index(axis) for axis in range(rank)])
    return out.contiguous().view(shape[rank - out_rank :])


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.dim())]


def _joint_size(q: Tensor, k: Tensor, v: Tensor, axis: int) -> int:
    """The first that is not 1, which also holds for grouped heads."""
    for tensor in (q, k, v):
        if tensor.shape[axis] != 1:
            return tensor.shape[axis]
    return 1


def _zeros(shape: tuple[int, ...], *tensors: Tensor | None) -> Tensor:
    """Sums over nothing, through which each input gets its gradient of zeros."""
    q, *others = [t[..., :0].sum() for t in tensors if t is not None and t.is_floating_point()]
    return sum(others, q).to(q.dtype).expand(shape).clone()


def _with_equal_heads(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    k_heads, v_heads = k.shape[-3], v.shape[-3]
    common = max(k_heads, v_heads)
    if common % k_heads != 0 or common % v_heads != 0:
        common = heads
    return _repeat_heads(k, common), _repeat_heads(v, common)


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    *outer, own, seq, dim = tensor.shape
    return tensor.unsqueeze(-3).expand(*outer, own, heads // own, seq, dim).flatten(-4, -3)


def _axes_that_join_the_heads(outer: list[int], mask: Tensor | None) -> list[int]:
    """Axes can merge without copies of the mask only if it varies along all of them, or none."""
    if mask is None:
        return []
    axes = [axis for axis, size in enumerate(outer) if size != 1]
    varying = [axis for axis in axes if mask.shape[axis] != 1]
    repeating = [axis for axis in axes if axis not in varying]
    if not varying or not repeating:
        return []
    return varying if mask.shape[-3] != 1 else repeating
