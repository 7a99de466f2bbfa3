"""Recognises the mask functions that the kernels have options for.

transformers composes a mask from closures, which torch.compile cannot look into. So the function is
called with symbols for its indices, and these note what it does with them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

MaskFunction = Callable[..., Any]


@dataclass
class Pattern:
    """Conditions that must all hold. It acts as the boolean tensor of a mask function."""

    behind: int | None = None  # how far a query sees
    ahead: int | None = None

    device = None

    def to(self, _: object) -> Pattern:
        return self

    def __and__(self, other: Pattern) -> Pattern:
        _require(isinstance(other, Pattern))
        return Pattern(_nearer(self.behind, other.behind), _nearer(self.ahead, other.ahead))


def recognise(function: MaskFunction) -> Pattern | None:
    try:
        pattern = function(_Index("batch"), _Index("head"), _Index("query"), _Index("key"))
    except (TypeError, AttributeError):  # it does something that the symbols cannot follow
        return None
    return pattern if isinstance(pattern, Pattern) else None


class _Index:
    def __init__(self, axis: str, less: int = 0) -> None:
        self.axis, self.less = axis, less

    def new_ones(self, *_: object, **__: object) -> Pattern:
        return Pattern()

    def new_zeros(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a union of masks")

    def __sub__(self, other: _Index | int) -> _Index | _Difference:
        if isinstance(other, _Index):
            _require(self.is_just("query") and other.is_just("key"))
            return _Difference()
        _require(isinstance(other, int))
        return _Index(self.axis, self.less + other)

    def __le__(self, other: _Index) -> Pattern:
        _require(self.is_just("key") and isinstance(other, _Index) and other.is_just("query"))
        return Pattern(ahead=0)

    def __gt__(self, other: _Index) -> Pattern:
        _require(self.is_just("key") and isinstance(other, _Index))
        _require(other.axis == "query" and other.less > 0)
        return Pattern(behind=other.less - 1)

    def __ge__(self, other: int) -> Pattern:
        _require(self.less == 0 and isinstance(other, int) and other == 0)
        return Pattern()

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("an equation")

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise TypeError("a computation with tensors")

    def is_just(self, axis: str) -> bool:
        return self.axis == axis and self.less == 0


class _Difference:
    """Of a query's position and a key's."""

    def __abs__(self) -> _Distance:
        return _Distance()


class _Distance:
    def __le__(self, most: int) -> Pattern:
        _require(isinstance(most, int) and most >= 0)
        return Pattern(most, most)


def _require(condition: bool) -> None:
    if not condition:
        raise TypeError("not a pattern that the kernels have options for")


def _nearer(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)
