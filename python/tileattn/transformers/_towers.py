"""Has vision and audio towers hand over all their windows at once.

Their layers pass `cu_seqlens` on only if `is_flash_attention_requested`, and otherwise attend to
each window in turn. Other code in the same files asks that question for other reasons, so only
those layers get another answer.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

_QUESTION = "is_flash_attention_requested"
_OUR_QUESTION = "_is_flash_attention_or_tileattn_requested"
# A model hands its keywords to the tower too, but these describe the text.
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def adapt(source: str) -> None:
    """Adapts the layers that the module of that name has defined so far, each of them once."""
    names = getattr(sys.modules.get(source), "__dict__", {})
    if _QUESTION not in names:
        return
    for layer in list(names.values()):
        if not (isinstance(layer, type) and issubclass(layer, torch.nn.Module)):
            continue
        forward: Any = vars(layer).get("forward")
        inner = inspect.unwrap(forward)
        if inspect.isfunction(inner) and _attends_by_windows(inner.__code__):
            # With a copy of the globals, it would miss what others patch in the module later.
            code, scope = inner.__code__, inner.__globals__
            scope[_OUR_QUESTION] = _or_tileattn(scope[_QUESTION])
            renamed = tuple(_OUR_QUESTION if x == _QUESTION else x for x in code.co_names)
            inner.__code__ = code.replace(co_names=renamed)
            layer.forward = _without_the_packing_of_text(forward)


def _attends_by_windows(code: CodeType) -> bool:
    # The names of a call's keywords are constants: one tuple, or one string each.
    keywords = [x for each in code.co_consts for x in (each if type(each) is tuple else [each])]
    return (
        _QUESTION in code.co_names
        and "split" in code.co_names + _names_within(code)
        and "cu_seqlens" in code.co_varnames[: code.co_argcount]
        and "cu_seq_lens_q" in keywords
    )


def _names_within(code: CodeType) -> tuple[str, ...]:
    """Before Python 3.12, a comprehension has code of its own."""
    return tuple(x for each in code.co_consts if isinstance(each, CodeType) for x in each.co_names)


def _or_tileattn(question: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda config: config._attn_implementation == "tileattn" or question(config)


def _without_the_packing_of_text(function: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.config._attn_implementation == "tileattn":
            keywords = {name: x for name, x in keywords.items() if name not in _PACKING}
        return function(self, *arguments, **keywords)

    # torch.compile limits the graphs of a code object, so each class needs its own.
    forward.__code__ = forward.__code__.replace()
    return functools.update_wrapper(forward, function)
