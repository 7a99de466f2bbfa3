"""The forward pass that is under way, which tells masks and layers of packed documents.

No argument could: many models pass neither `position_ids` nor unknown keywords on to their layers.
Only masks, which a checkpoint keeps, and refusals depend on it, so a recomputation needs none.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from tileattn.transformers._documents import Packing, offsets_in, packing_of, require

# Of a model's or a mask builder's. The cache's name depends on the version of transformers.
_MASK_AND_CACHE = "attention_mask", "past_key_values", "cache"
_IGNORES_PACKING = (
    "this model makes its mask without regard to packing, so tileattn cannot keep the documents "
    "apart; pad the batch instead"
)

# torch.compile follows this, but neither a subclass's default nor a ContextVar.
_thread = threading.local()


def current() -> Call | None:
    return getattr(_thread, "call", None)


def make_current(call: Call | None) -> None:
    _thread.call = call


class Call:
    def __init__(self, config: Any, given: dict[str, Any], outer: Call | None) -> None:
        """`given` has the arguments by name. `outer` is the call of the model around this one."""
        self.config, self.given = config, given
        self.is_multimodal = "text_config" in config.sub_configs
        self.has_encoder = _has_any(given, ("encoder_hidden_states", "cross_attention_states"))
        self.has_mask_or_cache: bool = _has_any(given, _MASK_AND_CACHE)
        self.for_next_mask: Packing | None = None
        self.has_told_a_mask = self._is_checked = False

        offsets, ids = offsets_in(given), given.get("position_ids")
        if offsets is not None and self.has_encoder:
            raise ValueError(
                "cu_seq_lens_k cannot describe the keys of both self-attention and "
                "cross-attention; mark the decoder's documents with position_ids, or pad the batch"
            )
        self.packing = packing_of(offsets, ids)
        if outer is not None and outer.packing and outer.given.get("position_ids") is ids:
            self.has_mask_or_cache = outer.has_mask_or_cache  # it may have made either itself
        elif _is_full(given.get("attention_mask")) or self._has_computed_positions(outer):
            self.packing = None

    def _has_computed_positions(self, outer: Call | None) -> bool:
        """A multimodal model computes M-RoPE's for one sequence, which a trace could not read."""
        if outer is None or outer.packing or not outer.is_multimodal or self.is_multimodal:
            return False
        return self.packing is not None and self.packing.has_several_axes()

    def is_for_text(self, config: Any) -> bool:
        """Whether that config is for the caller's tokens, and not for an image or a sound."""
        return not self.is_multimodal or type(config) is type(self.config.text_config)

    def packing_for(self, builder: dict[str, Any]) -> Packing | None:
        """For the mask that a builder with those arguments makes."""
        packing, config = self.packing, builder["config"]
        if (
            packing is None
            or builder.get("encoder_hidden_states") is not None
            or config._attn_implementation != "tileattn"
            or not self.is_for_text(config)
            or not packing.covers(*builder["inputs_embeds"].shape[:2])
        ):
            return None
        if packing.offsets or packing.has_several_axes():
            return packing
        if self.has_mask_or_cache or builder["position_ids"] is None:
            return packing
        # transformers would split at any step but +1, unless the model has made itself a cache.
        is_agreed = not _has_any(builder, _MASK_AND_CACHE)
        return Packing(None, packing.positions, by_steps=True, is_agreed=is_agreed)

    def check(self, mask: Tensor | None, q: Tensor, k: Tensor, is_causal: bool) -> None:
        """Refuses a mask of the model's own making that joins documents. One layer is checked."""
        batch, seq = q.shape[:2]
        if self._is_checked or self.packing is None or not self.packing.covers(batch, seq):
            return
        if self.is_multimodal:  # its text model has a call of its own
            return
        if self.has_told_a_mask and not is_causal and (mask is None or self.has_encoder):
            return  # cross-attention: self-attention has that other mask
        documents = self.packing.documents(batch, seq, _kept(self.given.get("attention_mask"), seq))
        if documents is not None:
            numbers = documents.to(q.device)[:, None]
            is_one = (numbers[..., 0] == numbers[..., -1]).all()
            if mask is None or k.shape[1] != seq:
                require(is_one, _IGNORES_PACKING)
            elif is_tracing(is_one) or not is_one:
                is_seen = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
                joins = is_seen & (numbers[..., None] != numbers[..., None, :])
                require(~joins.any(), _IGNORES_PACKING)
        if not torch.compiler.is_compiling():  # which allows no side effects in a checkpoint
            self._is_checked = True

    def check_both_halves(self, decoder_ids: object) -> None:
        """Refuses an encoder-decoder model's sources and targets that are both packed."""
        sources = _is_packed(self.packing, self.given.get("attention_mask"))
        targets = _is_packed(
            packing_of(None, decoder_ids), self.given.get("decoder_attention_mask")
        )
        if sources is not None and targets is not None:
            require(
                ~(sources & targets),
                "the encoder's and the decoder's inputs are both packed, but cross-attention "
                "cannot pair their documents; pad the batch instead",
            )


def _has_any(arguments: dict[str, Any], names: tuple[str, ...]) -> bool:
    return any(arguments.get(name) is not None for name in names)


def _is_full(mask: object) -> bool:
    """A full mask of the caller's own is obeyed as it stands."""
    masks = mask.values() if isinstance(mask, dict) else [mask]
    return any(isinstance(x, Tensor) and x.ndim > 2 for x in masks)


def _kept(mask: object, seq: int) -> Tensor | None:
    """`generate` may replace the padding mask with a `Mask`, or one for each layer type."""
    if isinstance(mask, dict):
        mask = next((each for each in mask.values() if each is not None), None)
    if (layout := getattr(mask, "described", None)) is not None and layout.q_length == seq:
        kept: Tensor | None = layout.kept_queries()
        return kept
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= seq:
        return mask[:, -seq:].bool()
    return None


def _is_packed(packing: Packing | None, mask: object) -> Tensor | None:
    if packing is None or packing.positions is None:
        return None
    _, batch, seq = packing.positions.shape
    kept = _kept(mask, seq)
    documents = packing.documents(batch if kept is None else len(kept), seq, kept)
    return None if documents is None else documents.any()
