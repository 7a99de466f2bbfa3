"""What a model's layers get in place of a seq² mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from tileattn._transformers import documents
from tileattn._transformers.layouts import Layout, lay_out, pack
from tileattn._transformers.patterns import MaskFunction


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask | Tensor:
    if isinstance(attention_mask, Mask):  # `generate` has built it ahead of the forward pass
        return attention_mask.renewed()
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache counts on in place
    sizes = batch_size, q_length, kv_length, q_offset, kv_offset
    device = torch.device(device)
    layout = lay_out(Layout(*sizes, mask_function, attention_mask, use_vmap, device))
    return Mask(layout, dtype, device)


class Mask:
    """Stands in for eager attention's additive mask, and becomes it when it is used as a tensor.

    It is no dataclass, because FSDP would copy that for each layer, and with it what is noted here.
    """

    ndim = 4

    def __init__(self, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = torch.Size((layout.batch_size, 1, layout.q_length, layout.kv_length))
        self.dtype, self.device = dtype, device
        self.hides_nothing = not layout.options and not layout.is_packed
        self._described = layout
        self._settled: Layout | None = None  # once a layer's keywords have told of any packing
        self._settled_for: documents.GivenPositions | None = None
        self._tensor: Tensor | None = None
        self._moved: dict[torch.device, Mask] = {}

    def layout(self, keywords: dict[str, Any]) -> Layout:
        """With the packing that the keywords tell of. Only the first layer to ask pays for it."""
        layout, given = self._described, keywords.get(documents.GIVEN_POSITIONS)
        if self._settled is not None and self._settled_for is given:
            return self._settled
        if layout.q_length == 1 or not layout.is_self_attention():
            return layout
        if (offsets := documents.offsets_in(keywords)) is not None:
            layout = self._packed_by_offsets(offsets)
        elif not layout.is_packed and (positions := documents.positions_in(keywords)) is not None:
            layout = self._packed_by_positions(positions)
        if not torch.compiler.is_compiling():  # which allows no side effects in a checkpoint
            self._settled, self._settled_for = layout, given
        return layout

    def _packed_by_offsets(self, offsets: tuple[Tensor, Tensor]) -> Layout:
        layout = self._described
        if (kept := layout.kept_queries()) is not None:
            documents.require(
                kept.all(), "cu_seq_lens_q is for a batch without padding, but this one has some"
            )
        numbers = documents.from_offsets(
            offsets[0].to(layout.device), layout.batch_size, layout.q_length
        )
        if self._tensor is not None and not layout.is_packed:
            documents.require((numbers[:, 0] == numbers[:, -1]).all(), documents.IGNORES_PACKING)
        return pack(layout, numbers, may_wait=not is_tracing(), offsets=offsets)

    def _packed_by_positions(self, positions: Tensor) -> Layout:
        """transformers itself looks for this only without a cache and a mask."""
        layout = self._described
        positions = (positions[None] if positions.ndim == 1 else positions).to(layout.device)
        if positions.shape not in ((1, layout.q_length), (layout.batch_size, layout.q_length)):
            return layout  # such as the coordinates of an image's patches
        is_readable = not is_tracing(positions)
        if is_readable and (positions[:, 1:] > positions[:, :-1]).all():
            return layout
        restarts = documents.restarts(positions, layout.kept_queries())
        if is_readable and not restarts.any():
            return layout
        if self._tensor is not None:
            documents.require(~restarts.any(), documents.IGNORES_PACKING)
        return pack(layout, restarts.cumsum(1).expand(layout.batch_size, -1), may_wait=is_readable)

    def tensor(self) -> Tensor:
        if self._tensor is None:
            kept = (self._settled or self._described).full_mask().to(self.device)
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            self._tensor = torch.where(kept, zero, torch.finfo(self.dtype).min)
        return self._tensor

    def edited(self) -> Tensor | None:
        """The tensor, if the model may have changed it in place."""
        tensor = self._tensor
        if tensor is None or torch.compiler.is_compiling() or tensor.is_inference():
            return tensor
        return tensor if tensor._version else None

    def renewed(self) -> Mask | Tensor:
        """For another forward pass, whose packing may differ."""
        edited = self.edited()
        return Mask(self._described, self.dtype, self.device) if edited is None else edited

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *arguments: Any, **options: Any) -> Mask | Tensor:
        """A model that is spread over devices moves its mask for each layer."""
        target = arguments[0] if len(arguments) == 1 else None
        is_move = isinstance(target, (torch.device, str, int)) and set(options) <= {"non_blocking"}
        if not is_move or self._tensor is not None:
            return self.tensor().to(*arguments, **options)
        device = torch.device(arguments[0])
        if device != self.device and device not in self._moved:
            self._moved[device] = Mask(self._described, self.dtype, device)
        return self._moved.get(device, self)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, arguments: Any = (), options: Any = None
    ) -> Any:
        arguments, options = tree_map_only(cls, cls.tensor, (arguments, options))
        return function(*arguments, **(options or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda mask, *others, **options: getattr(mask.tensor(), name)(*others, **options)


# Python looks for these on the class, and so never asks __getattr__.
_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
for _name in [
    *(prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")),
    *("matmul", "rmatmul", "neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"),
    *("getitem", "setitem", "len", "iter", "contains", "bool", "float", "int", "array"),
]:
    setattr(Mask, f"__{_name}__", _on_the_tensor(f"__{_name}__"))
