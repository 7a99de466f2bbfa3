"""The mask of one forward pass, as options of the kernels rather than as a seq² tensor."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from tileattn._transformers.patterns import MaskFunction, recognise

_INTERSECTION = masking_utils.and_masks().__code__


@dataclasses.dataclass
class Mask:
    """Stands in for a (batch, 1, seq_q, seq_k) tensor, and becomes one when it is used as one."""

    shape: tuple[int, int, int, int]
    build: Callable[[], Tensor]
    causal: bool = False
    window: tuple[int, int | None] | None = None
    q_offset: int | Tensor | None = None
    key_range: Tensor | None = None
    key_mask: Tensor | None = None
    cu_seqlens: Tensor | None = None  # over all rows of the batch
    may_be_packed: bool = False  # position ids have yet to say

    ndim = 4

    def check_fit(self, query: Tensor, key: Tensor) -> None:
        """A model may have left its mask alone because it is no tensor."""
        hides_some = self.causal or any(
            part is not None for part in (self.window, self.key_range, self.key_mask)
        )
        if hides_some and (query.shape[2], key.shape[2]) != self.shape[2:]:
            raise ValueError(
                f"the model's mask has shape {self.shape}, but it attends with {query.shape[2]} "
                f"queries to {key.shape[2]} keys; use attn_implementation='eager'"
            )

    def to(self, *arguments: Any, **options: Any) -> Mask | Tensor:
        """A model that is spread over devices moves its mask to each."""
        target = arguments[0] if len(arguments) == 1 else None
        if not isinstance(target, (torch.device, str, int)) or "dtype" in options:
            return self.build().to(*arguments, **options)
        moved: dict[str, Any] = {
            name: value.to(target) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        return dataclasses.replace(self, build=lambda: self.build().to(target), **moved)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, arguments: Any = (), options: Any = None
    ) -> Any:
        arguments, options = tree_map_only(cls, lambda mask: mask.build(), (arguments, options))
        return function(*arguments, **(options or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.build(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.build()[index]


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Mask | Tensor | None:
    if isinstance(attention_mask, Mask):  # `generate` has built it ahead of the forward pass
        return attention_mask
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache counts on in place
    arguments = {
        **others,
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "device": device,
        "allow_is_causal_skip": False,
        "allow_is_bidirectional_skip": False,
    }
    # Queries and keys are then the same tokens, and none is padding.
    is_plain = attention_mask is None and q_length == kv_length and not torch.is_tensor(q_offset)
    mask = Mask(
        (batch_size, 1, q_length, kv_length),
        functools.partial(masking_utils.eager_mask, **arguments),
    )
    if is_plain and q_length > 1 and _is_packed(mask_function, others):
        _add_packing(mask, mask_function, others.get("local_size"), device)
        return mask

    # That flag marks a model's own function, which may do anything with its indices.
    pattern = None if others.get("use_vmap") else recognise(mask_function)
    if pattern is None:
        full: Tensor | None = masking_utils.sdpa_mask(**arguments)
        return full
    mask.causal = pattern.ahead == 0
    if pattern.behind is not None:
        mask.window = (pattern.behind, pattern.ahead)
    mask.may_be_packed = is_plain and mask.causal and q_length > 1
    if mask.causal or mask.window is not None:
        position = q_offset - kv_offset
        if isinstance(position, Tensor) or position != kv_length - q_length:
            mask.q_offset = position
    if attention_mask is not None:
        _add_padding(mask, attention_mask[:, kv_offset : kv_offset + kv_length])
    return mask


def packed_offsets(begins_anew: Tensor) -> Tensor:
    """`cu_seqlens` from a flag for each token of each row but its first."""
    with_rows = torch.nn.functional.pad(begins_anew, (1, 0), value=True)
    return torch.nn.functional.pad(with_rows.flatten(), (0, 1), value=True).nonzero().flatten()


def _is_packed(function: MaskFunction, others: dict[str, Any]) -> bool:
    """Whether transformers has narrowed a causal mask of its own, as it does for packing."""
    return (
        getattr(function, "__code__", None) is _INTERSECTION
        and others.get("allow_is_causal_skip") is False
        and "allow_is_bidirectional_skip" not in others
        and not others.get("use_vmap")
    )


def _add_packing(
    mask: Mask, function: MaskFunction, width: int | None, device: torch.device | str
) -> None:
    """A sequence begins with a token that does not see the one before it."""
    samples = torch.arange(mask.shape[0], device=device)[:, None]
    tokens = torch.arange(1, mask.shape[2], device=device)[None]
    goes_on = function(samples, 0, tokens, tokens - 1).expand(mask.shape[0], -1)
    mask.cu_seqlens = packed_offsets(~goes_on)
    mask.causal, mask.window = True, None if width is None else (width - 1, None)


def _add_padding(mask: Mask, kept: Tensor) -> None:
    """`kept` is (batch, keys), and ends early where a static cache has room left."""
    kv_length = mask.shape[3]
    if not is_tracing(kept) and kept.shape[1] > 0:
        counts, starts = kept.sum(1), kept.byte().argmax(1)
        ends = kept.shape[1] - kept.flip(1).byte().argmax(1)
        host_counts, host_starts, host_ends = torch.stack([counts, starts, ends]).tolist()
        spans = zip(host_counts, host_starts, host_ends, strict=True)
        if all(count in (0, end - start) for count, start, end in spans):
            # A static cache keeps its range when it is full, or its graph would be compiled again.
            if torch.is_tensor(mask.q_offset) or any(count != kv_length for count in host_counts):
                mask.key_range = torch.stack([starts, starts + counts], dim=1)
            return
    mask.key_mask = torch.nn.functional.pad(kept, (0, kv_length - kept.shape[1]))[:, None, None]
