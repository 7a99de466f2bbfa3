"""Wraps each model's `forward`, and the first step of transformers' mask builders.

A forward pre-hook would miss `model.forward(...)` and `torch.compile(model.forward)`. Every class
is wrapped, because a config can be switched to tileattn at any time and without notice.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel, masking_utils

from tileattn.transformers import _calls, _towers
from tileattn.transformers._calls import Call
from tileattn.transformers._masks import Mask


@functools.cache
def install() -> None:
    initialise = PreTrainedModel.__init_subclass__.__func__

    def initialise_and_wrap(kind: type, /, **options: Any) -> None:
        initialise(kind, **options)
        _wrap_with_subclasses(kind)

    PreTrainedModel.__init_subclass__ = classmethod(initialise_and_wrap)
    _wrap_with_subclasses(PreTrainedModel)
    masking_utils._preprocess_mask_arguments = _noting(masking_utils._preprocess_mask_arguments)


def rewrap(model: PreTrainedModel) -> None:
    """Others may have replaced a `forward` since, or kept an earlier one, as accelerate does."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            _wrap_with_subclasses(type(part))
            for name in ("forward", "_old_forward"):
                if inspect.ismethod(bound := vars(part).get(name)) and bound.__self__ is part:
                    setattr(part, name, types.MethodType(_in_a_call(bound.__func__), part))


def _wrap_with_subclasses(kind: type[Any]) -> None:
    forward = inspect.getattr_static(kind, "forward")
    is_defined = inspect.isfunction(forward) and forward is not torch.nn.Module.forward
    if is_defined and (wrapped := _in_a_call(forward)) is not forward:
        kind.forward = wrapped
    _towers.adapt(kind.__module__)
    for subclass in type.__subclasses__(kind):
        _wrap_with_subclasses(subclass)


def _in_a_call(function: Callable[..., Any]) -> Callable[..., Any]:
    if hasattr(function, "_opens_tileattn_call"):
        return function
    parameters = list(inspect.signature(function).parameters.values())[1:]
    names = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        outer, call = _calls.current(), None
        if self.config._attn_implementation == "tileattn":
            call, arguments, keywords = _enter(self.config, names, arguments, keywords, outer)
        if call is outer:  # both are None
            return function(self, *arguments, **keywords)
        _calls.make_current(call)
        try:
            return function(self, *arguments, **keywords)
        finally:
            _calls.make_current(outer)

    # torch.compile limits the graphs of a code object, so each class needs its own.
    forward.__code__ = forward.__code__.replace()
    forward._opens_tileattn_call = True  # type: ignore[attr-defined]
    return functools.update_wrapper(forward, function)


def _enter(
    config: Any,
    names: tuple[str, ...],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    outer: Call | None,
) -> tuple[Call | None, tuple[Any, ...], dict[str, Any]]:
    """A call, if it has anything to tell, and the arguments to go on with."""
    if "batch_invariant" in keywords:  # some models would drop it before their layers
        raise TypeError(
            "batch_invariant is not an argument of a model; "
            "call tileattn.transformers.register(batch_invariant=...)"
        )
    if (
        outer is not None
        and not outer.is_for_text(config)
        and type(config) is not type(outer.config)
    ):
        # Models hand their keywords to a vision tower, with the offsets of the text among them.
        offsets = [x for x in ("cu_seq_lens_q", "cu_seq_lens_k") if x in outer.given]
        keywords = {name: x for name, x in keywords.items() if name not in offsets}
    given = dict(zip(names, arguments, strict=False)) | keywords
    call = Call(config, given, outer)
    if call.packing is None:
        return call if call.is_multimodal else None, arguments, keywords
    if "decoder_input_ids" in names:
        # A model that does not name `position_ids` hands them to both of its halves.
        name = "decoder_position_ids" if "position_ids" in names else "position_ids"
        call.check_both_halves(given.get(name))
    # `generate` builds masks ahead of the forward pass.
    mask = tree_map_only(Mask, lambda x: x.packed(call), given.get("attention_mask"))
    if "attention_mask" in keywords:
        keywords = keywords | {"attention_mask": mask}
    elif "attention_mask" in given:
        index = names.index("attention_mask")
        arguments = (*arguments[:index], mask, *arguments[index + 1 :])
    return call, arguments, keywords


def _noting(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    """Only this step learns whether a mask is for cross-attention. Its lengths cannot tell."""
    names = tuple(inspect.signature(preprocess).parameters)

    @functools.wraps(preprocess)
    def preprocess_and_note(*arguments: Any, **keywords: Any) -> Any:
        if (call := _calls.current()) is None:
            return preprocess(*arguments, **keywords)
        given = dict(zip(names, arguments, strict=False)) | keywords
        call.for_next_mask = call.packing_for(given)
        if call.for_next_mask is not None:
            given["position_ids"] = None  # or transformers would look for documents as well
        return preprocess(**given)

    return preprocess_and_note
