"""Prepares each model that is loaded with tileattn or switched to it."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tileattn._transformers.documents import GIVEN_POSITIONS, GivenPositions


@functools.cache
def watch() -> None:
    """transformers has no hook for this, but calls that method to load or switch any model."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_and_prepare(model: PreTrainedModel, *arguments: Any, **options: Any) -> Any:
        chosen = choose(model, *arguments, **options)
        if chosen == "tileattn":
            bases = [base for base in type(model).__mro__ if issubclass(base, PreTrainedModel)]
            for source in {base.__module__ for base in bases}:
                _keep_own_attention(source)
            _pass_positions_on(model)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose_and_prepare


def _keep_own_attention(source: str) -> None:
    """That module's layers that bypass the attention interface run as they do for "eager"."""
    names = getattr(sys.modules.get(source), "__dict__", {})
    # These would raise KeyError: they give the class of a layer by the implementation's name.
    tables = [x for x in names.values() if isinstance(x, dict) and _is_layer(x.get("eager"))]
    for table in tables:
        table.setdefault("tileattn", table["eager"])
    own = [table["tileattn"] for table in tables]
    if "ALL_ATTENTION_FUNCTIONS" not in names:
        defined = [x for x in names.values() if _is_layer(x) and x.__module__ == source]
        own += [x for x in defined if "Attention" in x.__name__ or x.__name__.endswith("Attn")]
    if own:
        layers = ", ".join(sorted({layer.__name__ for layer in own}))
        warnings.warn(
            f"this model keeps its own attention in {layers}, which tileattn cannot replace",
            stacklevel=1,
        )


def _pass_positions_on(model: PreTrainedModel) -> None:
    # A model of several modalities leaves this to its text model.
    if hasattr(model, "_tileattn_parameters") or "text_config" in model.config.sub_configs:
        return
    parameters = inspect.signature(model.forward).parameters
    if "position_ids" in parameters and any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        model._tileattn_parameters = tuple(parameters)
        model.register_forward_pre_hook(_add_positions, with_kwargs=True)


def _add_positions(
    model: PreTrainedModel, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    given = dict(zip(model._tileattn_parameters, arguments, strict=False)) | keywords
    ids, mask = given.get("position_ids"), given.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.ndim not in (1, 2) or ids.shape[-1] == 1:
        return None
    if model.config._attn_implementation != "tileattn":  # it has been switched since
        return None
    return arguments, keywords | {GIVEN_POSITIONS: GivenPositions(ids, mask)}


def _is_layer(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, torch.nn.Module)
