"""Prepares each model that is loaded with tileattn or switched to it."""

from __future__ import annotations

import functools
import sys
import warnings
from typing import Any

import torch
from transformers import PreTrainedModel

from tileattn.transformers import _hooks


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
            _hooks.rewrap(model)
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


def _is_layer(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, torch.nn.Module)
