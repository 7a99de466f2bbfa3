"""Recognises the mask functions that the kernels have options for.

transformers composes a mask from closures, which torch.compile cannot look into. So the function is
called with symbols for its indices, and these note what it does with them. Any step that they do
not know raises TypeError or AttributeError, and leaves the function unrecognised.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

MaskFunction = Callable[..., Any]


@dataclass
class Pattern:
    """Conditions that must all hold. It acts as the boolean tensor of a mask function."""

    behind: int | None = None  # how far a query sees
    ahead: int | None = None
    chunks: tuple[Tensor, int] | None = None  # where each row's first one starts, and their size
    documents: Tensor | None = None  # (batch, seq): a query sees the keys with its own number
    positions: Tensor | None = None  # (batch, seq): what the conditions read in place of indices

    device = None

    def to(self, _: object) -> Pattern:
        return self

    def __and__(self, other: Pattern) -> Pattern:
        _require(isinstance(other, Pattern))
        return Pattern(
            _nearer(self.behind, other.behind),
            _nearer(self.ahead, other.ahead),
            _only(self.chunks, other.chunks),
            _only(self.documents, other.documents),
            _only(self.positions, other.positions),
        )

    def __bool__(self) -> NoReturn:
        raise TypeError("a branch on a condition")


def _follow(function: MaskFunction) -> object:
    with _Lookups():
        return function(_Index("batch"), _Index("head"), _Index("query"), _Index("key"))


# After a graph break, torch.compile would start on the mask function, and trip over `_Lookups`.
_follow_uncompiled = torch.compiler.disable(_follow)  # type: ignore[no-untyped-call]


def recognise(function: MaskFunction) -> Pattern | None:
    try:
        pattern = (_follow if torch.compiler.is_compiling() else _follow_uncompiled)(function)
    except (TypeError, AttributeError):
        return None
    if not isinstance(pattern, Pattern):
        return None
    if pattern.positions is not None and pattern.documents is None:
        return None
    if pattern.chunks is not None and (pattern.behind is not None or pattern.ahead != 0):
        return None
    return pattern


class _Lookups(torch.overrides.TorchFunctionMode):
    """Follows `table[batch]` and `table[batch, index]`, and nothing else that a tensor does."""

    def __torch_function__(
        self, function: Any, _: object, arguments: Any = (), options: object = None
    ) -> _Origin | _Index:
        _require(function == Tensor.__getitem__)
        table, where = arguments
        batch, *token = where if isinstance(where, tuple) else (where,)
        _require(batch.axis == "batch" and len(token) <= 1)
        if not token:
            return _Origin(table)
        _require(isinstance(token[0], _Index) and token[0].table is None)
        _require(token[0].axis in ("query", "key"))
        return _Index(token[0].axis, table)


@dataclass(eq=False)
class _Index:
    """An index, or `table[batch, index]`."""

    axis: str
    table: Tensor | None = None

    def new_ones(self, *_: object, **__: object) -> Pattern:
        return Pattern()

    def __sub__(self, other: _Index | _Origin | int) -> _Difference | _Chunk | _Earlier:
        if isinstance(other, _Index):
            _require(_are_key_and_query(other, self))
            return _Difference(self.table)
        if isinstance(other, _Origin):
            return _Chunk(self, other.table)
        _require(isinstance(other, int) and other > 0)
        return _Earlier(self, other)

    def __le__(self, other: _Index) -> Pattern:
        _require(_are_key_and_query(self, other))
        return Pattern(ahead=0, positions=self.table)

    def __gt__(self, other: _Earlier) -> Pattern:
        _require(isinstance(other, _Earlier) and _are_key_and_query(self, other.index))
        return Pattern(behind=other.steps - 1, positions=self.table)

    def __ge__(self, other: int) -> Pattern:
        _require(isinstance(other, int) and other == 0)
        return Pattern(positions=self.table)

    def __eq__(self, other: Any) -> Any:
        _require(self.table is not None and _are_key_and_query(other, self))
        return Pattern(documents=self.table)


class _Symbol:
    """Comparing it must not fall back on its identity."""

    def __eq__(self, other: Any) -> Any:
        raise TypeError("an equation")


@dataclass(eq=False)
class _Origin(_Symbol):
    """`table[batch]`"""

    table: Tensor


@dataclass(eq=False)
class _Earlier(_Symbol):
    """`index - steps`"""

    index: _Index
    steps: int


@dataclass(eq=False)
class _Difference(_Symbol):
    """`query - key`"""

    table: Tensor | None
    is_absolute: bool = False

    def __abs__(self) -> _Difference:
        return _Difference(self.table, is_absolute=True)

    def __le__(self, most: int) -> Pattern:
        _require(self.is_absolute and isinstance(most, int) and most >= 0)
        return Pattern(most, most, positions=self.table)


@dataclass(eq=False)
class _Chunk:
    """`(index - origins[batch]) // size`"""

    index: _Index
    origins: Tensor
    size: int = 1

    def __floordiv__(self, size: int) -> _Chunk:
        _require(isinstance(size, int) and size > 0)
        return _Chunk(self.index, self.origins, self.size * size)

    def __eq__(self, other: Any) -> Any:
        _require(isinstance(other, _Chunk) and _are_key_and_query(self.index, other.index))
        _require(self.origins is other.origins and self.size == other.size)
        return Pattern(chunks=(self.origins, self.size), positions=self.index.table)


def _are_key_and_query(key: object, query: object) -> bool:
    return (
        isinstance(key, _Index)
        and isinstance(query, _Index)
        and (key.axis, query.axis) == ("key", "query")
        and key.table is query.table
    )


def _require(condition: bool) -> None:
    if not condition:
        raise TypeError("not a pattern that the kernels have options for")


def _nearer(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


def _only(first: Any, second: Any) -> Any:
    _require(first is None or second is None or first is second)
    return second if first is None else first
