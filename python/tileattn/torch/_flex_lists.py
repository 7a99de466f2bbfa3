"""PyTorch's BlockMask as this library's. Its lists decide, whatever its function says."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import FRAMEWORK
from tileattn._functions.blocks import BlockMask
from tileattn._ops.torch.traced import is_recorded

_ONE_BLOCK = 1 << 30  # PyTorch's size for a block that holds any sequence


class _Converted(NamedTuple):
    lists: list[Tensor]  # held, so that no other tensor gets their ids
    state: list[Any]
    tables: tuple[Tensor, Tensor]


_CONVERTED: weakref.WeakKeyDictionary[Any, _Converted] = weakref.WeakKeyDictionary()


def as_block_mask(mask: Any) -> Any:
    """Anything but PyTorch's BlockMask is returned as it is."""
    if not hasattr(mask, "kv_indices"):
        return mask
    # A graph must hold the conversion, so that a replay follows the lists.
    is_in_graph = is_recorded() or (
        mask.kv_indices.is_cuda and torch.cuda.is_current_stream_capturing()
    )
    keep, full = _tables_of(mask) if is_in_graph else _remembered_tables_of(mask)
    lengths = None if min(mask.BLOCK_SIZE) == _ONE_BLOCK else mask.seq_lengths
    return BlockMask(keep, full, mask.BLOCK_SIZE, mask.mask_mod, lengths)


def _remembered_tables_of(mask: Any) -> tuple[Tensor, Tensor]:
    all_lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    lists = [tensor for tensor in all_lists if tensor is not None]
    state = [mask.seq_lengths, mask.BLOCK_SIZE, FRAMEWORK.current_stream(mask.kv_indices)]
    state += [(id(tensor), None if tensor.is_inference() else tensor._version) for tensor in lists]
    converted = _CONVERTED.get(mask)
    if converted is None or converted.state != state:
        with torch.inference_mode(False):  # a later call may save the tables for its backward
            converted = _CONVERTED[mask] = _Converted(lists, state, _tables_of(mask))
    return converted.tables


def _tables_of(mask: Any) -> tuple[Tensor, Tensor]:
    columns = -(-mask.seq_lengths[1] // mask.BLOCK_SIZE[1])
    partial = _table(mask.kv_num_blocks, mask.kv_indices, columns)
    if mask.full_kv_num_blocks is None:
        return partial, torch.zeros_like(partial)
    full = _table(mask.full_kv_num_blocks, mask.full_kv_indices, columns)
    return partial | full, full


def _table(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Entries past a count may hold anything, and go to a spare column."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
    targets = torch.where(is_listed & (indices >= 0) & (indices < columns), indices, columns)
    table = indices.new_zeros((*targets.shape[:-1], columns + 1), dtype=torch.bool)
    table = table.scatter(-1, targets.long(), True)[..., :columns].contiguous()
    return table[(None,) * (4 - table.dim())]
