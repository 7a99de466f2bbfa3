"""Which keys each query of a forward pass sees, as options of the kernels where they have any."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from tileattn._functions.tracing import trace_mask
from tileattn.transformers._documents import Packing, to_offsets
from tileattn.transformers._patterns import MaskFunction, Pattern, recognise

# Of a function that surely fits the kernels. Overlays have a few dozen.
_MOST_OPERATIONS = 128
_MOST_AXES = 4


@dataclasses.dataclass
class Layout:
    """The fields down to `device` are transformers' description, and define the mask."""

    batch_size: int
    q_length: int
    kv_length: int
    q_offset: int | Tensor
    kv_offset: int
    mask_function: MaskFunction
    attention_mask: Tensor | None
    use_vmap: bool
    device: torch.device

    pattern: Pattern | None = None
    is_packed: bool = False
    # Where there is a pattern, these options describe the padding alone.
    padding: dict[str, Tensor] | None = None
    offsets: tuple[Tensor, Tensor] | None = None
    # For `attention_varlen` if there are offsets, and otherwise for `attention`.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def full_mask(self) -> Tensor:
        """Booleans, (batch, 1, seq_q, seq_k)."""
        mask: Tensor = masking_utils.sdpa_mask(
            self.batch_size,
            self.q_length,
            self.kv_length,
            self.q_offset,
            self.kv_offset,
            self.mask_function,
            self.attention_mask,
            allow_is_causal_skip=False,
            use_vmap=self.use_vmap,
            device=self.device,
        )
        return mask

    def with_whole_mask(self, options: dict[str, Any]) -> dict[str, Any]:
        """Adds the mask as a function that is traced once for all layers, or else as a tensor."""
        function = self.mask_function
        if self.attention_mask is not None:
            kept = masking_utils.prepare_padding_mask(
                self.attention_mask, self.kv_length, self.kv_offset
            )
            function = masking_utils.and_masks(function, masking_utils.padding_mask_function(kept))

        def is_kept(batch: Any, head: Any, query: Any, key: Any) -> Any:
            tokens = query + self.kv_offset, key + self.kv_offset
            return function(batch, torch.zeros_like(head), *tokens).bool()

        try:
            trace = trace_mask("mask_mod", is_kept, torch.empty(0, device=self.device))
        except (TypeError, AttributeError, ValueError):
            return options | {"mask": self.full_mask()}
        if trace.code.count(";") > _MOST_OPERATIONS or any(
            x.dim() > _MOST_AXES for x in trace.arrays
        ):
            return options | {"mask": self.full_mask()}
        # Copies, because the caller may change its tensors before the backward reads them.
        trace = trace._replace(arrays=[x.to(self.device, copy=True) for x in trace.arrays])
        others = {name: value for name, value in options.items() if name != "mask"}
        return others | {"mask_mod": trace, "q_offset": self.q_offset - self.kv_offset}

    def described_by(self, function: MaskFunction) -> Layout:
        """In a checkpoint, torch.compile cannot follow `dataclasses.replace`."""
        sizes = self.batch_size, self.q_length, self.kv_length, self.q_offset, self.kv_offset
        return Layout(*sizes, function, self.attention_mask, self.use_vmap, self.device)

    def tokens(self) -> Tensor:
        """The indices of the queries among all tokens, those in a cache included."""
        return torch.arange(self.q_length, device=self.device) + self.q_offset

    def kept_queries(self) -> Tensor | None:
        """Booleans, (batch, seq_q), or None where it is known that no token is padding."""
        if self.attention_mask is None or (self.padding is not None and not self.padding):
            return None
        kept: Tensor = masking_utils.prepare_padding_mask(
            self.attention_mask, self.kv_length, self.kv_offset
        )
        return kept[:, self.tokens()]

    def is_square(self) -> bool:
        """Whether the queries are all of the keys."""
        is_cached = torch.is_tensor(self.q_offset) or self.q_offset != self.kv_offset
        return self.q_length == self.kv_length and not is_cached


def lay_out(layout: Layout, packing: Packing | None) -> Layout:
    """Completes a layout from its description."""
    # That flag marks a model's own function, which may do anything with its indices.
    pattern = None if layout.use_vmap else recognise(layout.mask_function)
    if pattern is not None and pattern.documents is not None and not _are_runs(layout, pattern):
        pattern = None
    if pattern is not None:
        layout.pattern, layout.padding = pattern, _padding(layout)
        layout.options = _reach(layout, pattern) | layout.padding
        by_offsets = packing is not None and packing.offsets is not None
        if pattern.documents is not None and layout.q_length > 1 and not by_offsets:
            return _pack(layout, pattern.documents, _may_wait(may_break_graph=True))
    if packing is not None and (packed := with_packing(layout, packing)) is not layout:
        return packed
    if pattern is None or pattern.chunks is not None:
        layout.options = layout.with_whole_mask(layout.options)
    return layout


def with_packing(layout: Layout, packing: Packing) -> Layout:
    sizes = layout.batch_size, layout.q_length
    documents = packing.documents(*sizes, layout.kept_queries()) if packing.covers(*sizes) else None
    if documents is None:
        return layout
    may_wait = _may_wait(may_break_graph=packing.is_agreed)
    return _pack(layout, documents.to(layout.device), may_wait, packing.offsets)


def _may_wait(may_break_graph: bool) -> bool:
    return may_break_graph if torch.compiler.is_compiling() else not is_tracing()  # a CUDA graph


def _pack(
    layout: Layout, documents: Tensor, may_wait: bool, offsets: tuple[Tensor, Tensor] | None = None
) -> Layout:
    """Keeps each document to itself. Counting them, unless `offsets` does, waits for the GPU."""
    pattern, function = layout.pattern, layout.mask_function
    chunks = None if pattern is None else pattern.chunks
    if chunks is not None:  # they are counted anew in each document
        function, offsets = masking_utils.causal_mask_function, None

    def part_of(batch: Tensor, token: Tensor) -> Tensor:
        # What a cache holds belongs to the first document.
        query = (token - layout.q_offset).clamp(0, layout.q_length - 1)
        if chunks is None:
            return documents[batch, query]
        begins = torch.nn.functional.pad(documents.diff() != 0, (1, 0))
        firsts = torch.where(begins, layout.tokens(), chunks[0][:, None]).cummax(1).values
        return token - (token - firsts[batch, query]) % chunks[1]

    def is_together(batch: Tensor, _: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return part_of(batch, query) == part_of(batch, key)

    packed = layout.described_by(masking_utils.and_masks(function, is_together))
    packed.pattern, packed.padding, packed.is_packed = pattern, layout.padding, True
    reach = {} if pattern is None else _reach(layout, pattern)
    has_holes = layout.padding is None or "mask" in layout.padding
    if pattern is None or has_holes or not layout.is_square() or not (offsets or may_wait):
        packed.options = packed.with_whole_mask(reach)
        return packed
    if offsets is None:
        rows = torch.arange(layout.batch_size, device=layout.device)[:, None]
        parts = documents if chunks is None else part_of(rows, layout.tokens())
        begins_anew, kept = parts.diff() != 0, layout.kept_queries()
        cu_seqlens = to_offsets(begins_anew if kept is None else begins_anew | kept.diff())
        offsets = cu_seqlens, cu_seqlens
    packed.offsets, packed.options = offsets, reach
    return packed


def _are_runs(layout: Layout, pattern: Pattern) -> bool:
    """Whether each document is a run of tokens, in which positions differ as indices do."""
    documents, positions = pattern.documents, pattern.positions
    assert documents is not None
    if not layout.is_square() or layout.kv_offset != 0:
        return False
    if documents.shape != (layout.batch_size, layout.q_length):
        return False
    if is_tracing(documents):  # nothing can be read, but that is how transformers makes them
        return True
    steps = documents.diff()
    goes_on = steps == 0 if positions is None else (steps == 0) & (positions.diff() == 1)
    return bool((goes_on | (steps > 0)).all())


def _reach(layout: Layout, pattern: Pattern) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if pattern.ahead == 0:
        options["causal"] = True
    if pattern.behind is not None:
        options["window"] = (pattern.behind, pattern.ahead)
    position = layout.q_offset - layout.kv_offset
    if options and (torch.is_tensor(position) or position != layout.kv_length - layout.q_length):
        options["q_offset"] = position
    return options


def _padding(layout: Layout) -> dict[str, Any]:
    if layout.attention_mask is None:
        return {}
    # It ends early where a static cache has room left.
    kept = layout.attention_mask[:, layout.kv_offset : layout.kv_offset + layout.kv_length]
    if not is_tracing(kept) and kept.shape[1] > 0:
        counts, starts = kept.sum(1), kept.byte().argmax(1)
        ends = kept.shape[1] - kept.flip(1).byte().argmax(1)
        host_counts, host_starts, host_ends = torch.stack([counts, starts, ends]).tolist()
        spans = zip(host_counts, host_starts, host_ends, strict=True)
        if all(count in (0, end - start) for count, start, end in spans):
            # A static cache keeps its range when it is full, or its graph would be compiled again.
            if torch.is_tensor(layout.q_offset) or min(host_counts) < layout.kv_length:
                return {"key_range": torch.stack([starts, starts + counts], dim=1)}
            return {}
    kept = torch.nn.functional.pad(kept, (0, layout.kv_length - kept.shape[1]))
    return {"mask": kept[:, None, None]}
