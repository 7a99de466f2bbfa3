"""The functions of `bert_padding`."""

from __future__ import annotations

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import check_storage
from tileattn._ops.torch.inputs import check_tensor
from tileattn.flash_attn._calls import as_integer, check_axes


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of ``input`` that ``indices`` names, in that order."""
    check_tensor("input", input)
    check_axes("indices", indices, ("total",))
    check_storage(input=input, indices=indices)
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """``index_first_axis``, and ``input`` itself for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Undoes ``index_first_axis``. Of the ``first_axis_dim`` rows, those not named are zeros."""
    return _scattered("values", values, indices, as_integer("first_axis_dim", first_axis_dim))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens that a mask keeps. It waits for the GPU, to learn how many they are.

    Args:
        hidden_states: (batch, seqlen, ...).
        attention_mask: (batch, seqlen): true or 1 for a token, false or 0 for padding.
        unused_mask: Likewise: further slots to keep, which do not count as used.

    Returns:
        The kept tokens, (total, ...); their indices in the flattened batch; ``cu_seqlens``, int32;
        the most that a sequence keeps; and each sequence's count in ``attention_mask``, int32.
    """
    check_tensor("hidden_states", hidden_states)
    _check_mask("attention_mask", attention_mask, hidden_states)
    check_storage(
        hidden_states=hidden_states, attention_mask=attention_mask, unused_mask=unused_mask
    )
    kept = is_used = attention_mask.bool()
    lengths = used = is_used.sum(dim=1, dtype=torch.int32)
    if unused_mask is not None:
        _check_mask("unused_mask", unused_mask, hidden_states)
        kept = is_used | unused_mask.bool()
        lengths = kept.sum(dim=1, dtype=torch.int32)
    return *_packed(hidden_states, kept, lengths), used


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """``unpad_input`` for rows that each hold several sequences, and then padding.

    Args:
        hidden_states: (batch, seqlen, ...).
        attention_mask_in_length: (batch, seqlen): the lengths of a row's sequences, and zeros.

    Returns:
        The first four results of ``unpad_input``.
    """
    lengths = attention_mask_in_length
    check_tensor("hidden_states", hidden_states)
    _check_mask("attention_mask_in_length", lengths, hidden_states)
    check_storage(hidden_states=hidden_states, attention_mask_in_length=lengths)
    ends, seqlen = lengths.sum(dim=1, keepdim=True), lengths.shape[1]
    if (ends > seqlen).any() | (lengths < 0).any():
        raise ValueError(
            "attention_mask_in_length must have lengths of 0 or more, "
            f"which in each row add up to at most its {seqlen} tokens"
        )
    kept = torch.arange(seqlen, device=lengths.device) < ends
    return _packed(hidden_states, kept, lengths[lengths != 0].int())


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes ``unpad_input``: (total, ...) becomes (batch, seqlen, ...), with zeros as padding."""
    batch, seqlen = as_integer("batch", batch), as_integer("seqlen", seqlen)
    padded = _scattered("hidden_states", hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *padded.shape[1:])


def _packed(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().squeeze(1)
    from_zero = torch.cat([lengths.new_zeros(1), lengths])
    tokens = padded.flatten(0, 1).index_select(0, indices)
    return tokens, indices, from_zero.cumsum(0, dtype=torch.int32), int(from_zero.max())


def _scattered(name: str, rows: Tensor, indices: Tensor, count: int) -> Tensor:
    check_tensor(name, rows)
    check_axes("indices", indices, ("total",))
    if rows.shape[:1] != indices.shape:
        raise ValueError(
            f"{name} has shape {tuple(rows.shape)}, "
            f"but it must have a row for each of the {indices.shape[0]} indices"
        )
    check_storage(**{name: rows}, indices=indices)
    return rows.new_zeros((count, *rows.shape[1:])).index_put_((indices,), rows)


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    check_axes(name, mask, ("batch", "seqlen"))
    if mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} has shape {tuple(mask.shape)}, but it must be (batch, seqlen), the first two "
            f"axes of hidden_states, {tuple(hidden_states.shape)}"
        )
