"""What a model's layers get in place of a seq² mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from tileattn.transformers import _calls, _invariance
from tileattn.transformers._documents import Packing
from tileattn.transformers._layouts import Layout, lay_out
from tileattn.transformers._patterns import MaskFunction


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
        return attention_mask
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache counts on in place
    sizes = batch_size, q_length, kv_length, q_offset, kv_offset
    device = torch.device(device)
    packing = None
    if (call := _calls.current()) is not None:
        packing, call.for_next_mask = call.for_next_mask, None
        call.has_told_a_mask = call.has_told_a_mask or packing is not None
    layout = Layout(*sizes, mask_function, attention_mask, use_vmap, device)
    return Mask(_lay_out(layout, packing), dtype, device, knows_packing=packing is not None)


def _lay_out(layout: Layout, packing: Packing | None) -> Layout:
    """A trace cannot look for documents. It would take a mask function, which has other bits."""
    if packing is None or not _invariance.is_on:
        return lay_out(layout, packing)
    if packing.is_agreed or (packing.offsets and layout.attention_mask is None):
        return lay_out(layout, packing)
    laid_out: Layout = _count_documents_for_batch_invariance(layout, packing)
    return laid_out


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _count_documents_for_batch_invariance(layout: Layout, packing: Packing) -> Layout:
    """With fullgraph=True, the error shows this name."""
    return lay_out(layout, packing)


class Mask:
    """Stands in for eager attention's additive mask, and becomes it when it is used as a tensor.

    It is no dataclass, because FSDP would copy that for each layer, and with it what is noted here.
    """

    ndim = 4

    def __init__(
        self, layout: Layout, dtype: torch.dtype, device: torch.device, knows_packing: bool
    ) -> None:
        self.shape = torch.Size((layout.batch_size, 1, layout.q_length, layout.kv_length))
        self.dtype, self.device = dtype, device
        self.described, self.knows_packing = layout, knows_packing
        self._tensor: Tensor | None = None
        self._moved: dict[torch.device, Mask] = {}

    def packed(self, call: _calls.Call) -> Mask:
        """With the packing of a call that it was built ahead of."""
        call.has_told_a_mask = True
        if self.knows_packing or self.edited() is not None:
            return self
        layout = self.described.described_by(self.described.mask_function)
        return Mask(_lay_out(layout, call.packing), self.dtype, self.device, knows_packing=True)

    def tensor(self) -> Tensor:
        if self._tensor is None:
            kept = self.described.full_mask().to(self.device)
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            self._tensor = torch.where(kept, zero, torch.finfo(self.dtype).min)
        return self._tensor

    def edited(self) -> Tensor | None:
        """The tensor, if the model may have changed it in place."""
        tensor = self._tensor
        if tensor is None or torch.compiler.is_compiling() or tensor.is_inference():
            return tensor
        return tensor if tensor._version else None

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
            self._moved[device] = Mask(self.described, self.dtype, device, self.knows_packing)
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
